import pytest


@pytest.fixture
def limit_gpu(device, monkeypatch):
    from moeconf_kernels.fused import hardware

    def limit(name, most):
        gpu = hardware.gpu_of(device)
        gpu = gpu._replace(**{name: min(most, getattr(gpu, name))})
        monkeypatch.setattr(hardware, "gpu_of", lambda _: gpu)

    return limit


@pytest.fixture
def portable_only(monkeypatch):
    monkeypatch.setenv("MOECONF_KERNELS", "portable")
