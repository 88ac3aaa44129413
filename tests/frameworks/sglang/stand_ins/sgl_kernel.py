"""SGLang imports its CPU kernels, which are not published as a wheel. Here each fails if called."""


def __getattr__(name):
    if not name.endswith("_cpu"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"SGLang has called its kernel {name}")

    return missing
