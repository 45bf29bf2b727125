"""The store: one logic over two dialects, SQLite and PostgreSQL."""
