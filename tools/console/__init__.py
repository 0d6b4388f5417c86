"""What the commands share: options, output, progress and the state of the process."""
