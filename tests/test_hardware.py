from unitjax.backend.installed import accelerator_extra


def test_the_extra_follows_the_machines_devices(tmp_path):
    (card := tmp_path / "sys/bus/pci/devices/0").mkdir(parents=True)
    (card / "vendor").write_text("0x1ae0\n")
    (card / "device").write_text("0x0042\n")  # a network card
    assert accelerator_extra(tmp_path) is None
    (card / "device").write_text("0x0063\n")
    assert accelerator_extra(tmp_path) == "tpu"
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidia3").touch()
    assert accelerator_extra(tmp_path) == "cuda"
