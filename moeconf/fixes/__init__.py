"""New values as edits of the user's own text, verified by reading the edited text.

A reader says how its format takes a value, as `Change`s. documents.py finds the text for those in
YAML and JSON, and scripts.py for those on a launch. fixer.py reads the result, and keeps it only if
it gives the job that was asked for. `Checked.fixes` is the way in, and saving.py writes the file.
"""

from moeconf.fixes.patch import NoEdits, Obstacle, Patch, TextEdit, edited_bytes, edited_text

__all__ = ["NoEdits", "Obstacle", "Patch", "TextEdit", "edited_bytes", "edited_text"]
