"""The HTTP server that agents call. It listens on loopback, on a free port, and runs in a thread of its own.

The routes are `POST /v1/chat/completions` and `GET /v1/models`. Each episode has its own key, which ends with it and is
never stored.
"""

import asyncio
import json
import socket
import threading
from collections.abc import AsyncIterator, Callable
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from stridewise.tasks.agents.chat_requests import ApiError, ChatRequest, read_request
from stridewise.tasks.agents.chat_responses import ChatResponse
from stridewise.tasks.agents.episode import TOO_LARGE, AgentEpisode, Call, episode_over
from stridewise.tasks.agents.loading import HOST, MODEL
from stridewise.utils.console import Warnings
from stridewise.utils.errors import brief
from stridewise.utils.secrets import REDACTED

MAX_REQUEST_BYTES = 8 * 2**20
KEEP_ALIVE_SECONDS = 1.0
"""A call waits for its whole batch. Meanwhile it gets blank space this often, so that its client does not time out."""
_HEADERS = {"connection": "close", "x-should-retry": "false"}
"""An idle connection would outlive an episode whose agent never closes its client."""
_JSON = "application/json"


class AgentServer:
    def __init__(self) -> None:
        self.episodes: dict[str, AgentEpisode] = {}
        """The episodes that are under way, by their keys."""
        self._warnings = Warnings()
        self._socket = socket.create_server((HOST, 0), backlog=socket.SOMAXCONN)
        self.base_url = f"http://{HOST}:{self._socket.getsockname()[1]}/v1"

        routes = [Route("/v1/chat/completions", self._chat, methods=["POST"]), Route("/v1/models", self._models)]
        handlers: dict[Any, Any] = {ApiError: _refusal, HTTPException: _unknown_route}
        config = uvicorn.Config(
            Starlette(routes=routes, exception_handlers=handlers),
            backlog=socket.SOMAXCONN,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="agent server", daemon=True)
        self._thread.start()

    def soon(self, action: Callable[..., None], *arguments: Any) -> None:
        """Run an action on the server's event loop. Any thread may ask for that."""
        self._loop.call_soon_threadsafe(action, *arguments)

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()

    def _serve(self) -> None:
        with self._socket, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._server.serve([self._socket]))

    async def _models(self, request: Request) -> Response:
        self._episode_of(request)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "stridewise"}
        return Response(json.dumps({"object": "list", "data": [model]}), headers=_HEADERS, media_type=_JSON)

    async def _chat(self, request: Request) -> Response:
        episode = self._episode_of(request)
        try:
            body = (await _body(request)).replace(episode.key.encode(), REDACTED.encode())  # Prompts are stored.
            call = _taken(episode, body)
        except ApiError as error:
            episode.note_refusal(error)
            raise
        asked = call.prompt.request
        if asked.overridden:
            self._warnings.once(
                "overridden",
                f"The agent's calls set {', '.join(asked.overridden)}. Such settings are ignored, since the model must "
                "be sampled as it is trained: at the job's temperature, and with no constraint.",
            )
        media_type = "text/event-stream" if asked.stream else _JSON
        return StreamingResponse(_when_answered(episode, call), headers=_HEADERS, media_type=media_type)

    def _episode_of(self, request: Request) -> AgentEpisode:
        _, _, key = request.headers.get("authorization", "").partition(" ")
        if episode := self.episodes.get(key.strip()):
            return episode
        raise episode_over()


async def _body(request: Request) -> bytes:
    """Read a body that is too large to its end too, or else its client would see a broken pipe and not the error."""
    body = bytearray()
    try:
        async for chunk in request.stream():
            if len(body) <= MAX_REQUEST_BYTES:
                body += chunk
    except ClientDisconnect:
        raise ApiError("The request broke off.", "invalid_json") from None
    if len(body) > MAX_REQUEST_BYTES:
        raise ApiError(f"A request may have at most {MAX_REQUEST_BYTES // 2**20} MiB.", TOO_LARGE, status=413)
    return bytes(body)


def _taken(episode: AgentEpisode, body: bytes) -> Call:
    try:
        return episode.take(body, read_request(body))
    except ApiError:
        raise
    except Exception as error:  # A chat template is a program, and may fail in any way on a request.
        raise ApiError(f"The request cannot be rendered: {type(error).__name__}: {brief(error)}") from None


async def _when_answered(episode: AgentEpisode, call: Call) -> AsyncIterator[str]:
    """Yield blank space, which both JSON and a stream of events allow, and then the response."""
    request = call.prompt.request
    try:
        while not (await asyncio.wait([call.answer], timeout=KEEP_ALIVE_SECONDS))[0]:
            episode.note_waiting()
            yield ":\n\n" if request.stream else " "
    except (asyncio.CancelledError, GeneratorExit):
        episode.note_dropped(call)
        raise
    yield _written(call.answer.result(), request)


def _written(answer: ChatResponse | ApiError, request: ChatRequest) -> str:
    if not request.stream:
        return json.dumps(answer.as_json() if isinstance(answer, ApiError) else answer.completion())
    events = [answer.as_json()] if isinstance(answer, ApiError) else answer.chunks(request.include_usage)
    return "".join(f"data: {event}\n\n" for event in [*map(json.dumps, events), "[DONE]"])


async def _refusal(_: Request, error: ApiError) -> Response:
    return Response(json.dumps(error.as_json()), error.status, _HEADERS, _JSON)


async def _unknown_route(request: Request, error: HTTPException) -> Response:
    message = f"There is no route {request.method} {request.url.path}. The model is at POST /v1/chat/completions."
    if request.url.path.endswith("/responses"):
        message += " With openai-agents, use OpenAIChatCompletionsModel."
    return await _refusal(request, ApiError(message, "unknown_url", status=error.status_code))
