from hypothesis import settings

# The first call of a kernel compiles it, so examples have no deadline.
settings.register_profile("seeded", deadline=None, derandomize=True, database=None)
settings.load_profile("seeded")
