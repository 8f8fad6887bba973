"""GPUs that are sold in racks whose nodes NVLink joins."""

from traincast.devices.device import Device

RACK_DEVICES = 72  # GB200 NVL72 and GB300 NVL72


def comes_in_racks(device: Device | None) -> bool:
    return device is not None and device.name.startswith(("gb200", "gb300"))
