"""Users' tables and logs, read and checked."""
