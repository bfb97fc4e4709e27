"""Will a file's jobs fit? `validate`, `explain` and `plan` all take their figures from here."""
