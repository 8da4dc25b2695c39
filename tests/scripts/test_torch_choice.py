import pytest
from torch_choice import InstalledTorch, SetupError, gpu_vendor, torch_to_install


def on_the_bus(vendor, kind):
    device = "sys/bus/pci/devices/0000:03:00.0"
    return {f"{device}/vendor": f"{vendor}\n", f"{device}/class": f"{kind}\n"}


@pytest.mark.parametrize(
    ("files", "vendor"),
    [
        pytest.param({}, None, id="nothing"),
        pytest.param({"dev/kfd": ""}, "amd", id="amd driver"),
        pytest.param(on_the_bus("0x1002", "0x030000"), "amd", id="radeon without a driver"),
        pytest.param(on_the_bus("0x1002", "0x120000"), "amd", id="instinct without a driver"),
        pytest.param(on_the_bus("0x1002", "0x040300"), None, id="amd audio"),
        pytest.param(on_the_bus("0x8086", "0x030000"), None, id="intel graphics"),
        pytest.param({"sys/bus/pci/devices/0/vendor": "0x1002"}, None, id="unreadable class"),
        pytest.param({"dev/dxg": "", "opt/rocm/.info": ""}, "amd", id="rocm under wsl"),
        pytest.param({"usr/lib/wsl/lib/nvidia-smi": ""}, "nvidia", id="cuda under wsl"),
        pytest.param({"dev/nvidiactl": ""}, "nvidia", id="nvidia driver"),
        pytest.param({"dev/nvidiactl": "", "dev/kfd": ""}, "nvidia", id="geforce and a ryzen"),
    ],
)
def test_the_vendor_is_read_from_devices(tmp_path, files, vendor):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert gpu_vendor(tmp_path) == vendor


@pytest.mark.parametrize(
    ("vendor", "requirement"), [(None, "torch==2.13.0"), ("nvidia", "torch>=2.9")]
)
def test_a_machine_without_torch_gets_one(vendor, requirement):
    assert torch_to_install(None, vendor) == requirement


@pytest.mark.parametrize(
    ("version", "build", "vendor"),
    [
        ("2.9.1+rocm6.4", "rocm", "amd"),
        ("2.13.0+cpu", "cpu", "amd"),
        ("2.9.0a0+145a3a7.nv25.10", "cuda", "nvidia"),
        ("2.10.0", "cuda", None),
    ],
)
def test_an_installed_torch_is_kept(version, build, vendor):
    assert torch_to_install(InstalledTorch(version, build, "/packages"), vendor) is None


@pytest.mark.parametrize("installed", [None, InstalledTorch("2.13.0", "cuda", "/packages")])
def test_an_amd_machine_is_sent_to_the_rocm_build(installed):
    with pytest.raises(SetupError, match=r"AMD GPU.*\nFix: .*ROCm build"):
        torch_to_install(installed, "amd")


def test_a_torch_that_is_too_old_is_named_and_not_replaced():
    with pytest.raises(SetupError, match=r"2\.4\.1\+rocm6\.1 in /packages is older than 2\.9"):
        torch_to_install(InstalledTorch("2.4.1+rocm6.1", "rocm", "/packages"), "amd")
