"""`bertc serve`."""

import os
import re
import socket
import sys
import warnings
from ipaddress import ip_address
from typing import Annotated

import typer

from bertc.commands.options import DeviceOption, PrecisionOption
from bertc.errors import UserError

TOKEN_HINT = 'Set BERTC_TOKEN to the output of: python -c "import secrets; print(secrets.token_hex(16))"'


def serve(
    bundles: Annotated[list[str], typer.Argument(metavar="BUNDLE...", help="Directories or hub ids.")],
    host: Annotated[str, typer.Option(help="A non-loopback host needs BERTC_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
) -> None:
    """Serve bundles as JSON endpoints, with a page for trying them."""
    try:
        from bertc.server.app import create_app
        from bertc.server.connections import create_server
        from bertc.server.models import load_models
    except ModuleNotFoundError as error:
        raise UserError(f"The server needs {error.name}. Install bertc with its `serve` extra.") from None
    # Every local user can read a process's arguments, so the token is in the environment.
    token = os.environ.get("BERTC_TOKEN")
    if token and not re.fullmatch(r"[!-~]{16,}", token):
        raise UserError(f"BERTC_TOKEN needs 16 or more ASCII characters and no space. {TOKEN_HINT}")
    with _open_listener(host, port, token) as listener:
        models = load_models(bundles, device, precision)
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        print(f"Serving {', '.join(model.name for model in models)} at {url}", file=sys.stderr, flush=True)
        warnings.simplefilter("ignore")  # The document libraries' warnings quote users' text.
        create_server(create_app(models, token)).run([listener])


def _open_listener(host: str, port: int, token: str | None) -> socket.socket:
    """Return a listening socket. It is opened before the models load, so that a port in use fails fast."""
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if not token and not ip_address(address[0]).is_loopback:
            raise UserError(f"Other machines can reach {host}, so it needs a token. {TOKEN_HINT}")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Can't listen on {host}, port {port}: {error}. Set --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
