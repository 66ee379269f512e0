"""An engine's listening socket, which admits only the holders of its `Endpoint`."""

import hmac

import zmq
from zmq.auth.thread import ThreadAuthenticator

from engine_core.wire import MAX_FRAME_BYTES, Endpoint, Socket, new_socket

_MAX_UNSENT_FRAMES = 10_000
"""For each router. One that falls this far behind is dropped."""
_CLOSE_LINGER_MS = 1000


class Listener:
    """Listens on a free port of `host`, with fresh keys. Loopback gets them too: other users share it."""

    def __init__(self, host: str) -> None:
        server_key, server_secret = zmq.curve_keypair()
        self._client_key, client_secret = zmq.curve_keypair()
        self._context: zmq.Context[Socket] = zmq.Context()

        # Without an authenticator, CURVE would encrypt for any client that knows the server's public key.
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.start()
        self._authenticator.configure_curve_callback(credentials_provider=self)

        self.socket = new_socket(self._context, zmq.ROUTER)
        self.socket.curve_server = True
        self.socket.curve_secretkey = server_secret
        self.socket.router_mandatory = True  # Else a frame for a router that is gone or full is dropped silently.
        self.socket.maxmsgsize = MAX_FRAME_BYTES + 1024  # CURVE's own header counts.
        self.socket.sndhwm = _MAX_UNSENT_FRAMES
        self.socket.rcvhwm = 0  # A full queue would stop ZMQ from reading pings during a long step.
        self.socket.ipv6 = ":" in host
        self.socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")

        self.endpoint = Endpoint(
            address=self.socket.get_string(zmq.LAST_ENDPOINT),
            server_key=server_key.decode(),
            client_key=self._client_key.decode(),
            client_secret=client_secret.decode(),
        )

    def callback(self, domain: str, key: bytes) -> bool:
        """Tell the authenticator whether to admit the client that has proved `key`."""
        return hmac.compare_digest(key, self._client_key)

    def close(self) -> None:
        self.socket.close(linger=_CLOSE_LINGER_MS)
        self._authenticator.stop()
        self._context.term()
