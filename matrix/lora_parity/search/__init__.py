"""Pure searches over judged cells."""
