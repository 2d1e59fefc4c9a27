"""What a plan for the CPU records of the libraries that it was tuned with."""

from tunebench.backends import cpu


def test_the_blas_is_numpys_whatever_else_the_process_has_imported(monkeypatch):
    pools = [
        {"user_api": "blas", "internal_api": "openblas", "version": version, "filepath": path}
        for version, path in (("1", "scipy.libs/libblas.so"), ("2", "numpy.libs/libblas.so"))
    ]
    for loaded in pools, pools[::-1], pools[1:]:
        monkeypatch.setattr(cpu, "threadpool_info", loaded.copy)
        assert cpu.CpuBackend.versions()["blas"] == "openblas 2"
