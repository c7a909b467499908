"""What pyproject.toml cannot declare for colcon: the package layout and the files that ament looks for."""

from pathlib import Path

from setuptools import find_namespace_packages, setup

# These subpackages are at the top of the repository, and src/clapboard links to them, because `colcon build
# --symlink-install` sees only src/. Zip archives and Windows drop the links, and then each needs a mapping.
PACKAGE_DIRECTORIES = {
    f"clapboard.{name}": name for name in ("nodes", "config", "calibration") if not Path("src/clapboard", name).is_dir()
}


def list_packages(directory: str, name: str) -> list[str]:
    """Return the package `name` in `directory` and its subdirectories. setuptools warns about any omitted."""
    return [name, *(f"{name}.{child}" for child in find_namespace_packages(directory, exclude=["*__pycache__"]))]


def list_files(directory: str, pattern: str) -> list[str]:
    """Return the paths of the files in `directory` that match the glob `pattern`."""
    return sorted(str(path) for path in Path(directory).glob(pattern) if path.is_file())


packages = set(list_packages("src/clapboard", "clapboard"))
for package_name, package_directory in PACKAGE_DIRECTORIES.items():
    packages.update(list_packages(package_directory, package_name))

distribution = setup(
    packages=sorted(packages),
    package_dir={"": "src", **PACKAGE_DIRECTORIES},
    package_data={"": ["py.typed", "*.yaml", "*.xml", "*.rules", "*.html", "*.css", "*.js", "*.svg"]},
    data_files=[
        ("share/ament_index/resource_index/packages", ["resource/clapboard"]),
        ("share/clapboard", ["package.xml"]),
        ("share/clapboard/launch", list_files("launch", "*.launch.py")),
        ("lib/clapboard", list_files("ros2_ws/executables", "*")),
    ],
)
# colcon reads this object back from its repr, which a SpecifierSet does not survive.
distribution.python_requires = distribution.metadata.python_requires = str(distribution.python_requires)
