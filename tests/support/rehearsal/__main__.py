import argparse
import os
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

from tests.support import CACHE

ROOT = Path(__file__).resolve().parents[3]
#: As the script's help says.
REQUIREMENTS = ["pytest", "psutil", "trueno[llm,cuda]"]
NO_ADAPTERS = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES")
# The simulator checks all that the real one does, so this only drops its three options.
SANITIZER = '#!/bin/sh\nshift 3\nexec "$@"\n'


def distributions_needed(requirements):
    """Those that pip would install for these requirements, by name."""
    found, seen = {}, set()
    pending = [Requirement(text) for text in requirements]
    while pending:
        requirement = pending.pop()
        if str(requirement) in seen:
            continue
        seen.add(str(requirement))
        package = distribution(requirement.name)
        found[package.name] = package
        for needed in map(Requirement, package.requires or ()):
            environments = [{"extra": extra} for extra in requirement.extras or [""]]
            if not needed.marker or any(map(needed.marker.evaluate, environments)):
                pending.append(needed)
    return found


def make_environment(folder):
    """Links to this Python's files of the packages needed. The result is its `bin` folder."""
    venv.create(folder, symlinks=True, clear=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    packages = distributions_needed(REQUIREMENTS)
    del packages["trueno"]  # The script runs the checkout.
    for package in packages.values():
        for file in package.files:
            link = site_packages / file
            if file.parts[0] != ".." and not link.is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(package.locate_file(file))
    startup = f"{ROOT}\nimport tests.support.rehearsal.stand_ins as s; s.install()\n"
    (site_packages / "rehearsal.pth").write_text(startup, "utf-8")
    sanitizer = folder / "bin" / "compute-sanitizer"
    sanitizer.write_text(SANITIZER)
    sanitizer.chmod(0o755)
    return folder / "bin"


def main():
    parser = argparse.ArgumentParser(description=sys.modules[__package__].__doc__)
    parser.add_argument("folder", type=Path, help="for the environment and report.json")
    parser.add_argument("--wgpu", action="store_true", help="give the machine a wgpu adapter")
    parser.add_argument("--cases-per-file", type=int, default=1, help="on each backend")
    options = parser.parse_args()
    programs = make_environment(options.folder.resolve() / "environment")
    environment = os.environ | {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "PYTEST_PLUGINS": "tests.support.rehearsal.sample",
        "REHEARSAL_CASES_PER_FILE": str(options.cases_per_file),
        "REHEARSAL_TEST_CACHE": str(CACHE),
    }
    if not options.wgpu:
        environment |= dict.fromkeys(NO_ADAPTERS, "/none")
    command = [programs / "python", "-m", "tests.support.rehearsal.script"]
    report = options.folder.resolve() / "report.json"
    return subprocess.run([*command, report], cwd=ROOT, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
