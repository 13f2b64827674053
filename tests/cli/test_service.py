"""`mep service`, with programs of the test's own in place of launchctl and systemctl."""

import plistlib
import sys

import pytest

from mlx_expert_pager.cli import login


@pytest.fixture
def calls(tmp_path, monkeypatch):
    for name in ("launchctl", "systemctl"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho "$*" >> {tmp_path}/calls\n')
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("MEP_HOME", f'{tmp_path}/<a & "b"> 5%')
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    return lambda: (tmp_path / "calls").read_text().splitlines()


def test_a_launchd_agent(calls, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(login, "manager", login.Launchd)
    cli("service", "install")
    (path,) = tmp_path.glob("Library/LaunchAgents/*")
    agent = plistlib.loads(path.read_bytes())
    assert path.name == f"{agent['Label']}.plist" and path.stat().st_mode & 0o077 == 0
    assert agent["ProgramArguments"] == [sys.executable, "-P", "-m", "mlx_expert_pager", "serve"]
    assert agent["EnvironmentVariables"]["MEP_HOME"] == f'{tmp_path}/<a & "b"> 5%'
    assert agent["RunAtLoad"] is True and "hf_secret" not in path.read_text()
    cli("service", "remove")
    assert [call.split()[0] for call in calls()] == ["bootout", "bootstrap", "bootout"]
    assert not path.exists() and "not installed" in cli("service", "remove").stdout


def test_a_systemd_unit(calls, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(login, "manager", login.Systemd)
    printed = cli("service", "install", "--print").stdout
    assert not (tmp_path / ".config").exists()
    cli("service", "install")
    assert (unit := tmp_path / ".config/systemd/user/mep.service").read_text() == printed
    assert f'Environment="MEP_HOME={tmp_path}/<a & \\"b\\"> 5%%"' in printed.splitlines()
    cli("service", "remove")
    assert [call.split()[1] for call in calls()] == [
        "daemon-reload",
        "enable",
        "restart",
        "disable",
    ]
    (tmp_path / "systemctl").unlink()
    assert not unit.exists()
    cli("service", "install", fails="This machine has no systemctl")
