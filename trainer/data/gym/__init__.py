"""reasoning-gym as a source of rows. The library is imported only in processes of its own."""
