"""Runs the dashboard's proxy, and shows a browser the way in."""

import html
import tempfile
import threading
import webbrowser
from pathlib import Path

import httpx

from rampgate.app.admin_server import bind, serving_asgi
from rampgate.cli.terminal import say
from rampgate.signals import until_signalled
from rampgate.web.dashboard.proxy import proxy


async def serve(admin: httpx.Client, port: int, then: str, browser: bool) -> None:
    application, entrance = proxy(admin)
    with bind(("127.0.0.1", port)) as listener, tempfile.TemporaryDirectory() as folder:
        async with serving_asgi(application, listener) as url:
            link = url + entrance + then
            say(f"The dashboard is at {link}")
            say("That link carries your rights, so keep it to yourself. Ctrl-C ends it.", "dim")
            if browser:
                _open(link, Path(folder))
            await until_signalled()


def _open(link: str, private: Path) -> None:
    """Through a file that only this user can read: anyone can read a browser's command line."""
    page = private / "rampgate.html"
    page.write_text(
        f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(link)}">'
    )
    threading.Thread(target=webbrowser.open, args=(page.as_uri(),), daemon=True).start()
