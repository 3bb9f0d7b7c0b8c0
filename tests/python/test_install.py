"""`cmake --install`, the .deb, the tarball and the Python wheel, used away from the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from commands import ENVIRONMENT
from paths import BUILD, PENSTOCK, ROOT

NOBODY = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}
SETTINGS = {name: value for name, value in ENVIRONMENT.items() if name.startswith("PENSTOCK_")}
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
FILES = [
    "include/penstock.h",
    "share/man/man1/penstock.1",
    "share/bash-completion/completions/penstock",
    "share/zsh/site-functions/_penstock",
    "share/fish/vendor_completions.d/penstock.fish",
    "share/doc/penstock/LICENSE",
    "share/doc/penstock/docs/install.md",
    "share/doc/penstock/examples/penstock.service",
]
# What a Debian or Ubuntu with curl has.
BASE_LIBRARIES = r"lib(c|m|gcc_s|stdc\+\+|curl|ssl|crypto)\.so\.\d+|ld-linux.*"


def run(*command, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, errors="replace", timeout=300, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def generate(program, model, **options):
    flags = ["-m", model, "-p", "Hello", "-n", 16, "--seed", 1, "--ignore-eos"]
    return run(program, "generate", *flags, env=SETTINGS, cwd=model, **options)


def library_in(prefix):
    (library,) = prefix.glob("lib*/**/libpenstock.so")
    return library


@pytest.fixture(scope="module")
def version():
    return run(PENSTOCK, "--version").split()[1]


@pytest.fixture(scope="module")
def folder():
    """Unlike pytest's own folders, another user may read it."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture(scope="module")
def model(folder, tiny_model):
    copy = shutil.copytree(tiny_model, folder / "model")
    run("chmod", "-R", "a+rX", copy)
    return copy


@pytest.fixture(scope="module")
def installed(folder):
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved prefix")


@pytest.fixture(scope="module")
def packages(folder):
    if not (BUILD / "CPackConfig.cmake").exists():
        pytest.skip("packages are made on Debian or Ubuntu, without sanitizers")
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder / "packages", cwd=folder)
    return folder / "packages"


@pytest.fixture(scope="module")
def deb(folder, packages, version):
    (package,) = packages.glob(f"penstock_{version}_*.deb")
    depends = run("dpkg-deb", "--field", package, "Depends")
    assert "libcurl4" in depends and not re.search("-dev|cuda|nvidia|json", depends)
    run("dpkg-deb", "--extract", package, folder / "deb")
    return folder / "deb/usr"


@pytest.fixture(scope="module")
def tarball(folder, packages, version):
    (package,) = packages.glob(f"penstock-{version}-*.tar.gz")
    run("tar", "xf", package, "-C", folder)
    return folder / package.name.removesuffix(".tar.gz")


@pytest.fixture(params=["installed", "deb", "tarball"])
def prefix(request):
    return request.getfixturevalue(request.param)


def test_the_program_generates_without_root(prefix, model):
    assert generate(prefix / "bin/penstock", model, **NOBODY) == generate(PENSTOCK, model) != "\n"
    assert [name for name in FILES if not (prefix / name).stat().st_size] == []
    assert str(BUILD) not in run("readelf", "-d", prefix / "bin/penstock")


def test_the_library_exports_the_header_and_nothing_else(prefix, version):
    header = (prefix / "include/penstock.h").read_text()
    declared = re.findall(r"^PS_API [^(;]*?(\w+)\(", header, re.M)
    exported = run("nm", "-D", "--defined-only", library_in(prefix)).split()[2::3]
    assert sorted(exported) == sorted(declared) and "ps_engine_create" in exported
    soname = f"soname: [libpenstock.so.{version.split('.')[0]}]"
    assert soname in run("readelf", "-d", library_in(prefix))


def test_the_c_example_builds_with_pkg_config(prefix, model, version, tmp_path):
    libraries = library_in(prefix).parent
    variables = {"PATH": os.environ["PATH"], "PKG_CONFIG_LIBDIR": libraries / "pkgconfig"}
    assert run("pkg-config", "--modversion", "penstock", env=variables) == f"{version}\n"
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "penstock", env=variables))
    run("cc", prefix / "share/doc/penstock/examples/generate.c", *flags, cwd=tmp_path)
    variables = SETTINGS | {"LD_LIBRARY_PATH": libraries}
    printed = run(tmp_path / "a.out", model, "Hello", env=variables, cwd=tmp_path).strip()
    flags = ["-m", model, "-p", "Hello", "--raw", "-n", 32, "--temperature", 0]
    assert printed and printed == run(PENSTOCK, "generate", *flags, env=SETTINGS).strip()


def test_the_tarball_needs_no_toolkit_and_few_libraries(tarball):
    for binary in [tarball / "bin/penstock", library_in(tarball)]:
        dynamic = run("readelf", "-d", binary)
        needed = re.findall(r"NEEDED.*\[(.*)\]", dynamic)
        if any("amdhip" in name for name in needed):
            pytest.skip("a build for AMD needs ROCm's runtime")
        assert needed and [name for name in needed if not re.fullmatch(BASE_LIBRARIES, name)] == []
        assert not re.search("RPATH|RUNPATH", dynamic)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(tmp_path):
    unit = (ROOT / "examples/penstock.service").read_text()
    path = tmp_path / "penstock.service"
    path.write_text(unit.replace("ExecStart=penstock", f'ExecStart="{PENSTOCK}"'))
    result = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert result.returncode == 0 and path.name not in result.stderr, result.stderr


def wheel(tmp_path, version):
    run(*PIP, "wheel", *OFFLINE, ROOT / "python", cwd=tmp_path)
    (file,) = tmp_path.glob(f"penstock-{version}-*.whl")
    licence = zipfile.ZipFile(file).read(f"penstock-{version}.dist-info/licenses/LICENSE")
    assert licence == (ROOT / "LICENSE").read_bytes()
    return file


def git_url(tmp_path, version):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    return f"git+{ROOT.as_uri()}#subdirectory=python"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_python_package_runs_the_installed_program(source, installed, model, version, tmp_path):
    run(*PIP, "install", *OFFLINE, "--target", tmp_path / "site", source(tmp_path, version))
    script = """if True:
        import penstock, sys
        with penstock.Server(sys.argv[1]) as server:
            reply = server.chat("Hello", max_tokens=4, temperature=0)
        print(penstock.__file__, reply.usage.completion_tokens)
    """
    variables = SETTINGS | {"PATH": installed / "bin", "PYTHONPATH": tmp_path / "site"}
    printed = run(sys.executable, "-c", script, model, env=variables, cwd=tmp_path)
    assert printed == f"{tmp_path}/site/penstock/__init__.py 4\n"
