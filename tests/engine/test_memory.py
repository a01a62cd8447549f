import threading

from compro_cli.engine.memory import MemorySemaphore


def test_memory_semaphore_admits_batches_within_budget():
    semaphore = MemorySemaphore(10)
    is_admitted = threading.Event()

    def run_oversized_batch():
        with semaphore.reserve_bytes(50):
            is_admitted.set()

    thread = threading.Thread(target=run_oversized_batch)
    with semaphore.reserve_bytes(6), semaphore.reserve_bytes(4):
        thread.start()
        assert not is_admitted.wait(0.05)
    thread.join()
    assert is_admitted.is_set()
