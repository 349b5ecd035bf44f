import pytest
from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from fastapi.testclient import TestClient

from seatrial.deployments.vllm.seatrial_key import RequireKey

KEY = "0123456789abcdef"


def server():
    """It gets the middleware as vLLM adds a class that `--middleware` names."""
    app = FastAPI()
    app.add_api_route("/{route:path}", lambda: "done", methods=["GET", "POST"])

    @app.websocket("/stream")
    async def stream(socket: WebSocket):
        await socket.accept()

    app.add_middleware(RequireKey)
    return TestClient(app)


def test_every_route_but_the_health_check_needs_the_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", f"{KEY}\n")  # As it is read from a file.
    with server() as client:
        assert client.get("/health").is_success
        for route in ("/collective_rpc", "/v1/completions", "/health/more"):
            assert client.post(route, headers={"Authorization": f"Bearer {KEY}"}).json() == "done"
            for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": f"Bearer {KEY}0"}):
                assert client.post(route, headers=headers).status_code == 401
        with pytest.raises(WebSocketDisconnect), client.websocket_connect("/stream"):
            pass


def test_a_server_without_a_key_does_not_start(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    with pytest.raises(ValueError, match="Set VLLM_API_KEY"), server():
        pass
