"""AMD's Windows ML packages, as PowerShell lists them."""

import json

APPS = "C:\\Program Files\\WindowsApps\\"
FAMILIES = {
    "1.8.9.0": "MicrosoftCorporationII.WinML.AMD.GPU.EP.1.8",
    "2.0.3.0": "Microsoft.WinML.AMD.GPU.EP.2",
    "1.8.65.0": "Microsoft.WinML.AMD.GPU.EP.Framework.2",
}
FOLDERS = {version: f"{APPS}{name}_{version}_x64__8wekyb3d8bbwe" for version, name in FAMILIES.items()}


def as_powershell_prints(packages):
    items = [{"Version": version, "InstallLocation": str(folder)} for version, folder in packages.items()]
    text = json.dumps(items[0] if len(items) == 1 else items, indent=4, separators=(",", ":  "), ensure_ascii=False)
    return ("\ufeff" + text.replace("\n", "\r\n") + "\r\n").encode() if items else b""
