"""All that exists for the files of earlier releases."""
