"""Kills and suspends stoker's processes while jobs run, then judges what became of the jobs."""
