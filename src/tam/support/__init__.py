"""What every layer needs, and nothing about attention: errors, files, command lines."""
