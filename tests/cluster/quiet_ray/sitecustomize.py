"""Ray learns its own address by aiming a socket at a public DNS server, and no setting stops it.

Every Python on a test host loads this file, which tells Ray the address instead.
"""

import importlib.machinery
import os
import sys


class AddressGiver:
    def find_spec(self, name, path, target=None):
        if name != "ray._common.network_utils":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_replace(module):
            load(module)
            assert hasattr(module, "node_ip_address_from_perspective"), "Ray has moved its probe"
            module.node_ip_address_from_perspective = lambda address=None: own_address

        spec.loader.exec_module = load_and_replace
        return spec


if own_address := os.environ.get("TEST_HOST_ADDRESS"):
    sys.meta_path.insert(0, AddressGiver())
