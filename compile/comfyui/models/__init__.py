"""One file or folder for each thing that we speed up."""
