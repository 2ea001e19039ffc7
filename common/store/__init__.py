"""What is kept on disk: experiment files, checkpoints, their older formats, and other frameworks' weights."""
