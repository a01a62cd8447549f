"""Runs the `compro` command, in this process or in a subprocess."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from unittest.mock import patch

from compro_cli.commands.app import main
from compro_cli.progress import log

COMMAND = [sys.executable, "-m", "compro_cli"]


def run_cli(*arguments, rows=(), status=0):
    """Run the command in this process with `rows` as JSON Lines on standard input, and assert its exit `status`."""
    arguments = ["compro", *map(str, arguments)]
    with ExitStack() as stack:
        stdin, stdout, stderr = (stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8")) for _ in range(3))
        stdin.write(format_json_lines(rows))
        stdin.seek(0)
        stack.enter_context(patch.multiple(sys, argv=arguments, stdin=stdin))
        stack.enter_context(patch.multiple(log, handlers=[], propagate=log.propagate))
        stack.callback(log.setLevel, log.level)
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        exit_code = 0
        with redirect_stdout(stdout), redirect_stderr(stderr):
            try:
                main()
            except SystemExit as exit_request:
                exit_code = exit_request.code or 0
        if isinstance(exit_code, str):  # The interpreter prints such a code and exits with status 1.
            print(exit_code, file=stderr)
            exit_code = 1
        stdout.seek(0)
        stderr.seek(0)
        result = subprocess.CompletedProcess(arguments, exit_code, stdout.read(), stderr.read())
    assert result.returncode == status, result.stderr
    return result


def start_cli(*arguments, env=None, **popen_options):
    """Start the command in a subprocess with text pipes, and with `env` added to the environment."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    options = {**pipes, "text": True, **popen_options}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], env=os.environ | (env or {}), **options)


def run_cli_process(*arguments, rows=(), status=0, **start_options):
    """Like `run_cli`, but in a subprocess, for tests of imports, the environment and resource limits."""
    with start_cli(*arguments, **start_options) as process:
        stdout, stderr = process.communicate(format_json_lines(rows))
    assert process.returncode == status, stderr
    assert "Traceback" not in stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def wait_for_journal_writes(process, output_path, write_count, timeout=120):
    """Wait until `process` has modified the staging directory of `output_path` `write_count` more times."""
    staging_directory = output_path.with_name(f"{output_path.name}.partial")
    deadline = time.monotonic() + timeout
    # The first observed state is not a write.
    observed_times = set()
    while len(observed_times) <= write_count:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline, f"no {write_count} writes in {staging_directory} within {timeout} s"
        for path in staging_directory.glob("*-wal"):
            observed_times.add(path.stat().st_mtime_ns)
        time.sleep(0.02)


def format_json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]
