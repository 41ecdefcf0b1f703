"""A real ASGI server in a thread of its own, with whichever gateway a test hands it mounted under a prefix."""

import asyncio
import socket
import threading

PREFIX = "/inner/tercet"


class AsgiServer:
    def __init__(self, kind):
        self.gateway = None
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.port = self._socket.getsockname()[1]
        self._stop = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run(kind)), daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join(10)

    async def _run(self, kind):
        from starlette.applications import Starlette
        from starlette.routing import Mount

        app = Starlette(routes=[Mount(PREFIX, self._forward)])
        await {"uvicorn": self._on_uvicorn, "hypercorn": self._on_hypercorn}[kind](app)

    async def _forward(self, scope, receive, send):
        await self.gateway(scope, receive, send)

    async def _stopped(self):
        while not self._stop.is_set():
            await asyncio.sleep(0.1)

    async def _on_uvicorn(self, app):
        import uvicorn

        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, date_header=False))
        serving = asyncio.create_task(server.serve([self._socket]))
        await self._stopped()
        server.should_exit = True
        await serving

    async def _on_hypercorn(self, app):
        import hypercorn
        import hypercorn.asyncio

        options = {"bind": f"fd://{self._socket.detach()}", "include_date_header": False, "errorlog": None}
        await hypercorn.asyncio.serve(app, hypercorn.Config.from_mapping(options), shutdown_trigger=self._stopped)
