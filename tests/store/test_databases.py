"""PostgreSQL databases as hosts set them up: with a publication of every table, or in another encoding."""

import psycopg
import pytest

from perdure import Runtime, StoreError
from perdure.store import schema

from support.programs import ROOT
from support.running import run, scripted, sql

RELEASE_1 = (ROOT / "tests/release/format-1/dump.sql").read_text()
WITHOUT_KEY = """
    SELECT relname::text FROM pg_class c WHERE relkind = 'r' AND relname LIKE 'perdure%%'
    AND NOT EXISTS (SELECT 1 FROM pg_index WHERE indrelid = c.oid AND indisprimary)"""


def execute(url, statements):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(statements)


def encoded(postgres, encoding):
    name = f"test_{next(postgres.names)}"
    execute(postgres.url(), f"CREATE DATABASE {name} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    return postgres.url(name)


@pytest.mark.parametrize("before", ["SELECT 1", RELEASE_1], ids=["new", "of release 1"])
async def test_a_store_works_and_migrates_where_every_table_is_published(postgres, before, monkeypatch):
    with postgres.database() as url:
        execute(url, before)
        execute(url, "DELETE FROM perdure_workers" if before is RELEASE_1 else before)
        execute(url, "CREATE PUBLICATION everything FOR ALL TABLES")
        assert (await run(scripted("done"), url))["result"] == "done"
        assert await sql(url, "SELECT version FROM perdure_meta") == [(len(schema.MIGRATIONS),)]
        assert await sql(url, WITHOUT_KEY) == []
        monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, "CREATE TABLE perdure_later (x INTEGER)"])
        assert await sql(url, "SELECT * FROM perdure_later") == []


@pytest.mark.parametrize("encoding", ["LATIN1", "WIN1252", "EUC_JP"])
async def test_a_database_that_lacks_characters_is_refused_and_left_empty(postgres, encoding):
    url = encoded(postgres, encoding)
    with pytest.raises(StoreError, match=f"{encoding}.*UTF8"):
        await sql(url, "SELECT 1")
    with psycopg.connect(url) as connection:
        assert not connection.execute("SELECT 1 FROM pg_tables WHERE schemaname = 'public'").fetchall()


async def test_a_store_that_release_1_made_in_such_a_database_opens_with_a_warning(postgres, caplog):
    execute(url := encoded(postgres, "LATIN1"), RELEASE_1)
    async with Runtime(db=url, worker=False) as runtime:
        assert await runtime.tasks()
    assert "LATIN1" in caplog.text and "UTF8" in caplog.text


@pytest.mark.parametrize(("encoding", "query"), [("SQL_ASCII", ""), ("UTF8", "?client_encoding=LATIN1")])
async def test_any_text_is_kept_where_the_server_can_hold_it(postgres, encoding, query):
    agent = scripted("€ 汉字")
    async with Runtime([agent], db=encoded(postgres, encoding) + query) as runtime:
        task = await runtime.submit(agent, "€ 🙂", user="Zoë€", key="€1")
        assert await task.result() == "€ 汉字"
        assert [it["title"] for it in await runtime.tasks(search="€", key="€1")] == ["€ 🙂"]
