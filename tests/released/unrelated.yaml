# A file that --skip-unrelated passes over.
name: something else
