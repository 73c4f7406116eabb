import pytest
from sqlalchemy import create_engine

from tests.integrations.orm_sales import Base, url


@pytest.fixture
def engine(database):
    engine = create_engine(url(database))
    Base.metadata.create_all(engine)
    yield engine
    engine.dispose()


@pytest.fixture
def orders(app, engine):
    return app.queue("orders", attempts=1)


@pytest.fixture
def sold(sql):
    return lambda: [item for (item,) in sql("select item from sales order by item")]
