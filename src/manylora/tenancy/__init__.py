"""Who is calling, and the file that lists the tenants."""
