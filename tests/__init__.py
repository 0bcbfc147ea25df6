import contextlib

# If the NVRTC of CUDA 12 is installed, as `test_nvrtc_12.py` needs, even a CUDA 13 build of PyTorch loads it on import.
# Asked before that, the bindings take the one of their own version, which is what users have.
with contextlib.suppress(ImportError, RuntimeError):
    from cuda.bindings import nvrtc

    nvrtc.nvrtcVersion()
