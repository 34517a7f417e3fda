"""Opens OneDiff's workflows."""
