"""Write the table of fields in docs/layer-fields.md: python -m scripts.layer_table"""

from pathlib import Path

from moeconf.model.support import SUPPORT

PAGE = Path(__file__).parents[1] / "docs" / "layer-fields.md"
MARKER = "<!-- Generated from here on by python -m scripts.layer_table -->\n"


def updated_page() -> str:
    rows = ["| fields | status | note |", "|---|---|---|"]
    for row in SUPPORT:
        fields = ", ".join(f"`{name}`" for name in row.fields)
        rows.append(f"| {fields} | {row.status} | {row.note} |")
    written, marker, _ = PAGE.read_text().partition(MARKER)
    return f"{written}{marker}\n" + "\n".join(rows) + "\n"


if __name__ == "__main__":
    PAGE.write_text(updated_page())
