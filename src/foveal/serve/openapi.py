"""The OpenAPI description of a running server: its own model's answer, options and limits."""

from typing import Any

from pydantic.json_schema import models_json_schema

from foveal import __version__
from foveal.base.settings import Setting
from foveal.predict.predictor import Predictor
from foveal.serve.answers import ANSWERS, Body, Health, Refusal
from foveal.serve.config import ServeConfig
from foveal.serve.query import MOST_BOXES, parameters_of
from foveal.serve.uploads import LONGEST_SIDE

Json = dict[str, Any]
_SCHEMAS = "#/components/schemas/"
_TYPES = {bool: "boolean", int: "integer", float: "number"}
_FILE = {"type": "string", "format": "binary"}


def describe(predictor: Predictor[Any, Any], config: ServeConfig, has_token: bool) -> Json:
    task = predictor.description.task
    bodies = ANSWERS[task], Health, Refusal
    _, schemas = models_json_schema([(each, "serialization") for each in bodies], ref_template=_SCHEMAS + "{model}")
    guards = {403: "The request comes from another site, or names another host."}
    guards |= {401: "The token is missing or wrong."} if has_token else {}
    health = {
        "operationId": "health",
        "summary": "Say that the server is up. It does not wait in the queue.",
        "responses": {"200": _response("The server is up.", Health)} | _refusals(guards),
    }
    predict = _predict(predictor, config)
    predict["responses"] |= _refusals(guards)
    return {
        "openapi": "3.1.0",
        "info": {"title": f"foveal {task}", "version": __version__},
        "paths": {"/predict": {"post": predict}, "/health": {"get": health}},
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}] if has_token else [],
    }


def _predict(predictor: Predictor[Any, Any], config: ServeConfig) -> Json:
    pixels = f"{config.most_pixels:,} pixels, or {LONGEST_SIDE:,} on a side"
    refusals = _refusals(
        {
            400: "A parameter is unknown or wrong, the body is empty, or a form does not have just one part.",
            408: f"The body took over {config.upload_seconds:g} s to arrive.",
            413: f"The body has over {config.most_bytes:,} bytes, or the image has over {pixels}.",
            415: "The body is no image in a known format.",
            422: "The image is damaged, or does not suit the model, the page or the boxes.",
            500: "The model failed.",
            503: f"{config.queue} requests wait already, uploads fill their memory, or the server is stopping.",
        }
    )
    retry = {"description": "The seconds to wait.", "required": True, "schema": {"type": "integer"}}
    refusals["503"]["headers"] = {"Retry-After": retry}
    form = {"type": "object", "properties": {"file": _FILE}, "required": ["file"]}
    return {
        "operationId": "predict",
        "summary": "Predict for one image.",
        "parameters": [_parameter(each) for each in parameters_of(predictor).values()],
        "requestBody": {
            "description": "An image file. Its format is told from its bytes, whatever the Content-Type.",
            "required": True,
            "content": {"application/octet-stream": {"schema": _FILE}, "multipart/form-data": {"schema": form}},
        },
        "responses": {"200": _response("The result.", ANSWERS[predictor.description.task])} | refusals,
    }


def _parameter(setting: Setting) -> Json:
    schema: Json
    if setting.is_tuple:
        schema = {"type": "array", "items": {"type": "string", "examples": ["10,20,64,48"]}, "maxItems": MOST_BOXES}
    else:
        rules = {"default": setting.default, "minimum": setting.at_least, "maximum": setting.at_most}
        schema = {"type": _TYPES[setting.kind]} | {key: value for key, value in rules.items() if value is not None}
    return {"name": setting.name, "in": "query", "description": setting.help, "schema": schema}


def _refusals(causes: dict[int, str]) -> Json:
    return {str(status): _response(cause, Refusal) for status, cause in causes.items()}


def _response(description: str, body: type[Body]) -> Json:
    schema = {"$ref": _SCHEMAS + body.__name__}
    return {"description": description, "content": {"application/json": {"schema": schema}}}
