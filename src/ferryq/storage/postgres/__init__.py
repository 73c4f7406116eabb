"""PostgreSQL, directly or through a transaction pooler."""
