"""A connection string either connects or is refused. Its password is never shown, and never names a file."""

import os
import traceback
from pathlib import Path

import psycopg
import pytest

from perdure import PerdureError, Runtime
from perdure.store.conninfo import options_in

from support.postgres import PASSWORD
from support.programs import free_port
from support.running import run, scripted, sql

URL = "postgresql://tester:{password}@127.0.0.1:{port}/{name}"
REST = URL.removeprefix("postgresql")
PAIRS = "host=127.0.0.1 port={port} dbname={name} user=tester password={password}"
JDBC = "jdbc:postgresql://127.0.0.1:{port}/{name}?user=tester&password={password}"

CONNECTING = [
    URL,
    *(scheme + REST for scheme in ("postgres", "POSTGRESQL", "postgresql+psycopg", "postgresql+asyncpg")),
    f"postgresql+asyncpg{REST}?ssl=disable",
    f"postgresql+psycopg_async{REST}",
    PAIRS,
    "  port = {port}\n host='127.0.0.1' password = '{password}' user=tester dbname={name} ",
    "application_name=x " + PAIRS,
    "options='-c search_path=public' " + PAIRS,
    JDBC,
    JDBC + "&ssl=false",
    *(f"{left}{URL}{right}" for left, right in ('""', "''", "``", "“”", ("\ufeff ", "\r\n"), ('" ', ' "'))),
    f"DATABASE_URL={URL}",
    f'export DATABASE_URL="{URL}";',
    f"DATABASE_URL='{PAIRS}'",
    f"DATABASE_URL={PAIRS}",
    f'database_url = "{URL}"',
    f"DATABASE_URL: {URL}",
    f"spring.datasource.url={JDBC}",
    f"psql '{URL}'",
    f'$ psql "{PAIRS}"',
    f"psql -d {URL}",
]
REFUSED = [
    "Host=127.0.0.1;Port={port};Database={name};Username=tester;Password={password}",
    "host=127.0.0.1;port={port};password={password}",
    "Server=127.0.0.1,{port};User Id=tester;Pwd={password};",
    "Driver={{PostgreSQL}};Server=127.0.0.1;Port={port};Uid=tester;Pwd={password}",
    "pgsql:host=127.0.0.1;port={port};password={password}",
    "HOST=127.0.0.1 PORT={port} PASSWORD={password}",
    "host=127.0.0.1 port={port} user= password={password}",
    "host=127.0.0.1 port={port} dbname=x,password={password}",
    "host=127.0.0.1 port={port} password=two {password}",
    "host=127.0.0.1 port={port} password=two {password}=x",
    "host=127.0.0.1 port={port} password='{password}",
    "host=127.0.0.1 port={port} dbname=" + URL,
    "PGPASSWORD={password} psql -h 127.0.0.1 -p {port} -U tester",
    f"psql '{URL}' -c 'SELECT 1'",
    '{{"host": "127.0.0.1", "port": {port}, "password": "{password}"}}',
    "127.0.0.1:{port}:{name}:tester:{password}",
    "tester:{password}@127.0.0.1:{port}/{name}",
    "tester:{password}@tcp(127.0.0.1:{port})/{name}",
    "tester/{password}@127.0.0.1:{port}/{name}",
    "jdbc:oracle:thin:tester/{password}@127.0.0.1:{port}:{name}",
    "jdbc:sqlserver://127.0.0.1:{port};user=tester;password={password}",
    *(scheme + REST for scheme in ("mysql", "mongodb+srv", "prisma+postgres", "my-sql", "r2dbc:postgresql", "")),
    f"DATABASE_URL='mysql{REST}'",
    f"<{URL}>",
    f"My database is at {URL}",
    URL.replace("://", ":/"),
    URL.replace("://", "//"),
    "./" + URL,
    "sqlite+pysqlcipher://:{password}@/tasks.db",
    "sqlite:///tasks.db?password={password}",
    "postgresql://127.0.0.1:{port}/{name};password={password}",
    "postgresql://127.0.0.1:{port}/{name}&password={password}",
    "postgresql://127.0.0.1:{port}/{name}?password=a&{password}=b",
    "postgresql://tester@azure:{password}@127.0.0.1:{port}/{name}",
    *(URL.replace("{password}", f"a{mark}{{password}}") for mark in ("@", "/", "%", " ", "@b/", "/?b=")),
    URL.replace("{password}", "a@b?{password}=c"),
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    """Whatever a string leaves out, libpq must not fill in with a server that is not the test's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PGHOSTADDR", "127.0.0.1")
    monkeypatch.setenv("PGPORT", str(free_port()))


@pytest.fixture(scope="module")
def place(postgres):
    with postgres.database() as url:
        yield {"port": postgres.port, "name": url.rpartition("/")[2]}


async def refusal(db):
    """All that a traceback would show."""
    with pytest.raises(PerdureError) as caught:
        async with Runtime(db=db, worker=False):
            pass
    assert not list(Path().iterdir())
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("form", CONNECTING)
async def test_a_usual_spelling_connects_and_hides_a_wrong_password(form, place):
    assert await sql(form.format(password=PASSWORD, **place), "SELECT current_database()::text") == [(place["name"],)]
    said = await refusal(form.format(password="hunter2", **place))
    assert "authentication failed" in said and "hunter2" not in said


@pytest.mark.parametrize("form", REFUSED)
async def test_any_other_is_refused_with_a_spelling_that_works(form):
    said = await refusal(form.format(password="hunter2", port=free_port(), name="shop"))
    assert "postgresql://" in said and "cannot be reached" not in said and "hunter2" not in said


@pytest.mark.parametrize("make", [Path, lambda url: Path(url).absolute(), str.encode])
async def test_a_url_that_was_taken_for_a_path_is_refused(make):
    assert "hunter2" not in await refusal(make(URL.format(password="hunter2", port=free_port(), name="shop")))


async def test_a_value_of_another_type_is_refused():
    assert "db is a dict" in (said := await refusal({"password": "hunter" + "2"})) and "hunter2" not in said


@pytest.mark.parametrize(
    ("password", "form"),
    [
        ("a#b?c:d'e\"f[g]=&+", "postgresql://odd:a#b?c:d'e\"f[g]=&+@127.0.0.1:{port}/{name}"),
        ("a@b/c% é", "postgresql://odd:a%40b%2Fc%25%20%C3%A9@127.0.0.1:{port}/{name}"),
        ("a@b", "postgresql://127.0.0.1:{port}?dbname={name}&user=odd&password=a@b"),
        ("a b+c", "jdbc:postgresql://127.0.0.1:{port}/{name}?user=odd&password=a+b%2Bc"),
        ("a'b://c;d e", r"host=127.0.0.1 port={port} dbname={name} user=odd password='a\'b://c;d e'"),
        ("a.db", "host=127.0.0.1 port={port} dbname={name} user=odd password=a.db"),
        ("a;", "host=127.0.0.1 port={port} dbname={name} user=odd password=a;"),
    ],
)
async def test_odd_characters_of_a_password_reach_the_server(password, form, postgres, place):
    with psycopg.connect(postgres.url(), autocommit=True) as admin:
        admin.execute(psycopg.sql.SQL("CREATE ROLE odd LOGIN IN ROLE tester PASSWORD {}").format(password))
        try:
            await sql(postgres.url(place["name"]), "SELECT 1")
            assert await sql(form.format(**place), "SELECT current_user::text") == [("odd",)]
        finally:
            admin.execute("DROP ROLE odd")


async def test_a_parameter_of_another_driver_is_named(place):
    assert "parameter pgbouncer" in await refusal(URL.format(password="hunter2", **place) + "?pgbouncer=true")


@pytest.mark.parametrize("form", [JDBC + "&ssl=true", f"postgresql+asyncpg{REST}?ssl=require"])
async def test_a_demand_for_tls_is_kept(form, place):
    assert "SSL was required" in await refusal(form.format(password=PASSWORD, **place))


def test_jdbc_goes_on_verifying_the_server():
    assert options_in(f"jdbc:postgresql://127.0.0.1:{free_port()}/shop?ssl=true")["sslmode"] == "verify-full"


@pytest.mark.parametrize(
    "path",
    [
        *("tasks", "my tasks.db", "a=b", "user=ann/tasks.db", "host=web1.sqlite", "./host=web1", "runs/port=1/tasks"),
        *("ann@example.com.db", "12:30.db", "runs/12:30@home/x.db", "postgres", "psql.db", "passwords/x.db", "'x.db'"),
        *("2026-01-02T10:20:30.db", "file:x.db", "password=reset.db", "psql notes.db", "run:2026/x.db"),
    ],
)
async def test_a_path_is_still_a_path(path):
    await sql(path, "SELECT 1")
    assert Path(path).is_file()


@pytest.mark.parametrize("form", ["host=web1", PAIRS, JDBC, f'"{URL}"'])
async def test_a_file_that_release_1_made_of_a_string_keeps_its_tasks(form, caplog):
    name = form.format(password="hunter2", port=free_port(), name="shop")
    task = await run(scripted("done"), "tasks.db")
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    await sql("tasks.db", "VACUUM INTO ?", os.path.abspath(name))  # a rename could leave commits behind in the WAL
    caplog.set_level("INFO")
    async with Runtime([scripted("done")], db=name) as runtime:
        assert await runtime.task(task["id"]).result() == "done"
    assert "SQLite file" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize("way", ["flag", "variable", "unquoted", "unquoted psql"])
def test_the_command_line_shows_no_password(perdure, way):
    pairs = PAIRS.format(password="hunter2", port=free_port(), name="shop")
    url = URL.format(password="hunter2", port=free_port(), name="shop")
    perdure.env["PERDURE_DB"] = pairs if way == "variable" else ""
    words = {"flag": ["--db", pairs], "unquoted": ["--db", *pairs.split()], "unquoted psql": ["--db", "psql", url]}
    done = perdure("ls", *words.get(way, []), status=2)
    assert "hunter2" not in done.stdout + done.stderr and not list(perdure.folder.iterdir())


def test_a_suggested_command_holds_no_part_of_a_password(perdure, postgres):
    with postgres.database() as url, psycopg.connect(url, autocommit=True) as admin:
        admin.execute("CREATE ROLE hinted LOGIN IN ROLE tester PASSWORD 'a,b''hunter2'")
        done = perdure("submit", "go", "--db", url.replace(f"tester:{PASSWORD}", "hinted:a,b'hunter2"))
    assert "--db" in done.stderr and "hunter2" not in done.stderr
