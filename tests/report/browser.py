"""Headless Chromium, asked what it made of some pages."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    " --disable-component-update --disable-sync"
)


def evaluate(folder, pages, width_px, expression):
    """The expression's value for each page, which it sees as `doc` and `win`."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    frames = "".join(f'<iframe width="{width_px}" srcdoc="{html.escape(page)}"></iframe>' for page in pages)
    script = f"""onload = () => document.body.textContent = JSON.stringify(
        [...document.querySelectorAll("iframe")]
        .map(({{contentDocument: doc, contentWindow: win}}) => ({expression})))"""
    (folder / "frames.html").write_text(f'<meta charset="utf-8"><script>{script}</script><body>{frames}')
    command = [chromium, *_FLAGS.split(), f"--user-data-dir={folder / 'profile'}", "--hide-scrollbars"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    command += ["--dump-dom", (folder / "frames.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
