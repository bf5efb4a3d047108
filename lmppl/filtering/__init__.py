"""`lmppl filter`: score each record, select among them, and copy the selected ones."""
