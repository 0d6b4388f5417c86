"""Installs servers for the tests from conda-forge, with no need of conda itself.

Usage: python .ci/fetch_servers.py DIRECTORY NAME...
"""

import asyncio
import sys
from pathlib import Path

import rattler


async def install_packages(directory: str, names: list[str]) -> None:
    virtual_packages = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], names, virtual_packages=virtual_packages)
    await rattler.install(records, Path(directory).absolute(), show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(install_packages(sys.argv[1], sys.argv[2:]))
    except Exception as error:
        sys.exit(f"conda-forge: {' '.join(str(error).split())}")
