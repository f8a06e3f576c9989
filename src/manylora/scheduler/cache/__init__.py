"""The pages that sequences hold, and the prefix cache."""
