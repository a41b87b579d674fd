"""The report: its schema, its text and HTML forms, and the gate against an earlier one."""
