"""vLLM asks this for a platform while it is still importing the module of platforms."""


def find():
    return "cpu_platform.Platform"
