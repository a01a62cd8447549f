"""The caption pipeline that the command, the Python API and Ray share."""
