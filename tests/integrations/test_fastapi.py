import runpy
from pathlib import Path

from fastapi.testclient import TestClient

from tests.support.databases import execute
from tests.support.waiting import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/fastapi_shop/main.py"
TOKEN = "a-token-that-is-long-enough"


def test_the_example_handles_orders_and_guards_its_dashboard(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DASHBOARD_TOKEN", TOKEN)
    example = runpy.run_path(str(EXAMPLE))

    with TestClient(example["api"], base_url="http://localhost") as client:
        assert client.post("/orders", json={"item": "tea"}).status_code == 202
        assert wait_until(lambda: execute("shop.db", "select item from sales")) == [("tea",)]

        assert client.get("/queues/").status_code == 401
        page = client.get("/queues/", headers={"Authorization": f"Bearer {TOKEN}"})
        assert page.status_code == 200
        assert "orders" in page.text
    example["app"].close()
