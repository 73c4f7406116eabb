"""What the tests of SQLAlchemy share."""

from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from tests.support.databases import is_postgres


class Base(DeclarativeBase):
    pass


class Sale(Base):
    __tablename__ = "sales"
    item: Mapped[str] = mapped_column(primary_key=True)
    count: Mapped[int] = mapped_column(default=0)


def url(database, sqlite="sqlite"):
    if is_postgres(database):
        return database.replace("postgresql", "postgresql+psycopg", 1)
    return f"{sqlite}:///{database}"


def dead(queue):
    return sorted(letter.body for letter in queue.dead_letters())
