"""The API that scripts call. Each operation computes its result, writes its files and prints a summary."""
