"""What llama-server's clients expect beside OpenAI's routes."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from htserve import __version__
from htserve.server.intake import read_body
from htserve.server.models import Named, Offered
from htserve.server.protocols.chat import ChatRequest
from htserve.server.schema import takes
from htserve.server.wire import Json

OTHER_PATHS = {path: f"/v1{path}" for path in ("/chat/completions", "/completions", "/responses", "/models")}
OTHER_PATHS |= {"/v1/health": "/health", "/embeddings": "/v1/embeddings"}
OTHER_PATHS |= dict.fromkeys(["/rerank", "/reranking", "/v1/reranking", "/v2/rerank"], "/v1/rerank")
SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty")

router = APIRouter()


class OtherPaths:
    """Gives a route its usual path before the guards see it, so that both spellings are treated alike."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app({**scope, "path": OTHER_PATHS.get(scope["path"], scope["path"])}, receive, send)


@router.get("/props")
async def props(service: Named) -> Response:
    plan, sampling = service.engine.plan, service.sampling
    params = {name: getattr(sampling, name) for name in SAMPLING_FIELDS}
    params["repeat_penalty"] = sampling.repetition_penalty
    return Json(
        {
            "default_generation_settings": {"n_ctx": plan.context_length, "params": params},
            "total_slots": service.engine.max_running,
            "model_alias": service.model,
            "model_path": Path(plan.files[0]).name,
            "modalities": {"vision": plan.models.vision is not None, "audio": False},
            "chat_template": service.template,
            "build_info": f"htserve {__version__}",
            "is_sleeping": service.engine.state == "asleep",
        }
    )


@router.post("/apply-template", openapi_extra=takes(ChatRequest))
async def apply_template(request: Request, models: Offered) -> Response:
    """The prompt that this chat completion would give the model."""
    body = await read_body(request, ChatRequest)
    service = await models.service(body.model)
    return Json({"prompt": await service.detokenize(await service.render(body.conversation()))})
