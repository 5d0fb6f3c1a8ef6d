"""Log formats that people run, with made-up values, and what an incident looks like in each."""

import functools
import json
import random
import uuid
from datetime import UTC, datetime
from string import Template
from typing import NamedTuple

START = datetime(2026, 3, 2, 9, tzinfo=UTC).timestamp()


@functools.cache
def changing(number, seconds):
    """The values that change from line to line. `seconds` counts from the start of the test."""
    draw, at = random.Random(number), datetime.fromtimestamp(START + seconds, UTC)
    milli, micro = f"{at.microsecond // 1000:03}", f"{at.microsecond // 1000:03}{draw.randrange(1000):03}"
    return {
        "clock": f"{at:%H:%M:%S}",
        "milli": milli,
        "micro": micro,
        "iso": f"{at:%Y-%m-%dT%H:%M:%S}.{milli}Z",
        "epoch": int(at.timestamp()),
        "ip": f"10.0.{draw.randrange(256)}.{draw.randrange(1, 255)}",
        "port": draw.randrange(32768, 61000),
        "pid": draw.randrange(1000, 30000),
        "ms": draw.randrange(1, 400),
        "fraction": f"{draw.randrange(1000):03}",
        "size": draw.randrange(120, 9000),
        "id": draw.randrange(10**5, 10**6),
        "hex": f"{draw.getrandbits(96):024x}",
        "uuid": uuid.UUID(int=draw.getrandbits(128), version=4),
    }


class Format(NamedTuple):
    template: str
    steady: dict  # what fills the template while all is well
    incidents: dict  # what changes in each incident. The first is also the error that surges

    def line(self, number, seconds, incident=None):
        values = self.steady | (self.incidents[incident] if incident else {})
        return Template(Template(self.template).safe_substitute(values)).substitute(changing(number, seconds))

    def record(self, shape, number, seconds, incident=None):
        line = self.line(number, seconds, incident)
        return json.loads(line) if shape == "parsed" else {"log": line}

    @property
    def shapes(self):
        return ("raw", "parsed") if self.template.startswith("{") else ("raw",)


STATUSES = {"500": {"status": 500}, "404": {"status": 404}}

FORMATS = {
    "nginx": Format(
        '$ip - - [02/Mar/2026:$clock +0000] "GET /orders/$id HTTP/1.1" $status $size "-" "Mozilla/5.0 (X11; Linux '
        'x86_64; rv:133.0) Gecko/20100101 Firefox/133.0"',
        {"status": 200},
        {**STATUSES, "499": {"status": 499}},
    ),
    "ingress-nginx": Format(
        '$ip - - [02/Mar/2026:$clock +0000] "GET /orders/$id HTTP/2.0" $status $size "-" "okhttp/4.12.0" 412 '
        "0.$fraction [shop-orders-80] [] 10.1.4.7:8080 $size 0.$fraction $upstream $hex",
        {"status": 200, "upstream": 200},
        {"502": {"status": 502, "upstream": 502}, "upstream 503": {"upstream": 503}},
    ),
    "nginx-json": Format(
        '{"time_local":"02/Mar/2026:$clock +0000","remote_addr":"$ip","request":"GET /orders/$id HTTP/1.1",'
        '"status":"$status","body_bytes_sent":"$size","request_time":"0.$fraction"}',
        {"status": 200},
        STATUSES,
    ),
    "nginx-error": Format(
        "2026/03/02 $clock [$level] 31#31: *$id an upstream response is buffered to a temporary file "
        "/var/cache/nginx/proxy_temp/4/07/0000$id while reading upstream, client: $ip, server: shop.example, "
        'request: "GET /orders/$id HTTP/1.1", host: "shop.example"',
        {"level": "warn"},
        {"crit": {"level": "crit"}, "emerg": {"level": "emerg"}},
    ),
    "envoy": Format(
        '[$iso] "GET /orders/$id HTTP/1.1" $status $flags 0 $size $ms $ms "$ip" "okhttp/4.12.0" "$uuid" '
        '"orders.shop" "10.1.4.7:8080"',
        {"status": 200, "flags": "-"},
        {"503": {"status": 503, "flags": "UF"}, **STATUSES, "client went away": {"flags": "DC"}},
    ),
    "envoy-json": Format(
        '{"start_time":"$iso","method":"GET","path":"/orders/$id","protocol":"HTTP/1.1","response_code":$status,'
        '"response_flags":"$flags","bytes_sent":$size,"duration":$ms,"request_id":"$uuid",'
        '"upstream_host":"10.1.4.7:8080"}',
        {"status": 200, "flags": "-"},
        {"503": {"status": 503, "flags": "UH"}, **STATUSES, "client went away": {"flags": "DC"}},
    ),
    "haproxy": Format(
        "$ip:$port [02/Mar/2026:$clock.$milli] web api/s1 0/0/1/$ms/$ms $status $size - - $state 1/1/0/0/0 0/0 "
        '"GET /orders/$id HTTP/1.1"',
        {"status": 200, "state": "----"},
        {"503": {"status": 503}, "504": {"status": 504, "state": "sH--"}, "server broke off": {"state": "SD--"}},
    ),
    "alb": Format(
        "https 2026-03-02T$clock.${micro}Z app/shop/7d1c09aa43be6f21 $ip:$port 10.1.4.7:8080 0.001 0.$fraction 0.000 "
        '$status $target 412 $size "GET https://shop.example:443/orders/$id HTTP/1.1" "okhttp/4.12.0" '
        "ECDHE-RSA-AES128-GCM-SHA256 TLSv1.2 arn:aws:elasticloadbalancing:eu-west-1:111122223333:targetgroup/orders/"
        '5be1a07c92d3f648 "Root=1-69a55210-$hex" "shop.example" "session-reused" 1 2026-03-02T$clock.${milli}000Z '
        '"forward" "-" "-" "10.1.4.7:8080" "$target" "-" "-"',
        {"status": 200, "target": 200},
        {"500": {"status": 500, "target": 500}, "502": {"status": 502, "target": "-"}, "460": {"status": 460}},
    ),
    "gin": Format(
        '[GIN] 2026/03/02 - $clock | $status |   $ms.${fraction}µs |    $ip | GET      "/orders/$id"',
        {"status": 200},
        STATUSES,
    ),
    "gin-in-colour": Format(
        "[GIN] 2026/03/02 - $clock |\x1b[${colour}m $status \x1b[0m|   $ms.${fraction}µs |    $ip |\x1b[97;44m GET     "
        '\x1b[0m "/orders/$id"',
        {"status": 200, "colour": "97;42"},
        {"500": {"status": 500, "colour": "97;41"}, "404": {"status": 404, "colour": "90;43"}},
    ),
    "aspnet": Format(
        "$level: Microsoft.AspNetCore.Hosting.Diagnostics[2] Request finished HTTP/1.1 GET http://shop/orders/$id - "
        "$status - application/json;+charset=utf-8 $ms.${fraction}1ms",
        {"status": 200, "level": "info"},
        {**STATUSES, "fail": {"level": "fail"}},
    ),
    "aspnet-serilog": Format(
        "[$clock $level] HTTP GET /orders/$id responded $status in $ms.${fraction}4 ms",
        {"status": 200, "level": "INF"},
        {"500": {"status": 500, "level": "ERR"}, "404": {"status": 404}, "WRN": {"level": "WRN"}},
    ),
    "aspnet-json": Format(
        '{"EventId":2,"LogLevel":"$level","Category":"Microsoft.AspNetCore.Hosting.Diagnostics","Message":"Request '
        'finished HTTP/1.1 GET http://shop/orders/$id - $status $size application/json $ms.${fraction}1ms","State":'
        '{"ElapsedMilliseconds":$ms.${fraction}1,"StatusCode":$status,"ContentLength":$size,"Path":"/orders/$id"}}',
        {"status": 200, "level": "Information"},
        {**STATUSES, "Error": {"level": "Error"}},
    ),
    "klog": Format(
        '${level}0302 $clock.$micro       1 replica_set.go:679] "Finished syncing" kind="ReplicaSet" '
        'key="shop/cart-$hex" duration="$ms.${fraction}µs" ready=$ready',
        {"level": "I", "ready": "true"},
        {"E": {"level": "E"}, "W": {"level": "W"}, "F": {"level": "F"}, "false": {"ready": "false"}},
    ),
    "klog-http": Format(
        'I0302 $clock.$micro       1 httplog.go:134] "HTTP" verb="GET" URI="/api/v1/namespaces/shop/pods/cart-$id" '
        'latency="$ms.${fraction}ms" userAgent="kubelet/v1.34.3 (linux/amd64)" audit-ID="$uuid" srcIP="$ip:$port" '
        "resp=$status",
        {"status": 200},
        {**STATUSES, "429": {"status": 429}},
    ),
    "zap": Format(
        '{"level":"$level","ts":$epoch.$micro,"caller":"grpc/server.go:212","msg":"finished unary call",'
        '"grpc.method":"Charge","grpc.code":"$code","grpc.time_ms":$ms.$fraction,"peer.address":"$ip:$port"}',
        {"level": "info", "code": "OK"},
        {"error": {"level": "error"}, "dpanic": {"level": "dpanic"}, "Unavailable": {"code": "Unavailable"}},
    ),
    "zap-console": Format(
        '$iso\t$level\tworker/queue.go:88\tjob finished\t{"job": $id, "took": "${ms}ms", "acked": $acked}',
        {"level": "INFO", "acked": "true"},
        {"ERROR": {"level": "ERROR"}, "false": {"acked": "false"}},
    ),
    "logrus": Format(
        'time="2026-03-02T${clock}Z" level=$level msg="payment $outcome" order=$id status=$status took=${ms}ms',
        {"level": "info", "outcome": "succeeded", "status": 200},
        {"error": {"level": "error"}, "warning": {"level": "warning"}, "failed": {"outcome": "failed"}, **STATUSES},
    ),
    "logrus-terminal": Format(
        "$level[0$fraction] payment handled                               order=$id took=${ms}ms",
        {"level": "INFO"},
        {"ERRO": {"level": "ERRO"}, "FATA": {"level": "FATA"}},
    ),
    "logrus-json": Format(
        '{"level":"$level","msg":"payment $outcome","order":$id,"time":"2026-03-02T${clock}Z","took":$ms}',
        {"level": "info", "outcome": "succeeded"},
        {"error": {"level": "error"}, "failed": {"outcome": "failed"}},
    ),
    "pino": Format(
        '{"level":$level,"time":$epoch$milli,"pid":1,"hostname":"cart-0","req":{"id":$id,"method":"GET",'
        '"url":"/orders/$id","remoteAddress":"$ip","remotePort":$port},"res":{"statusCode":$status},'
        '"responseTime":$ms,"msg":"request completed"}',
        {"level": 30, "status": 200},
        {"50": {"level": 50}, "40": {"level": 40}, **STATUSES},
    ),
    "bunyan": Format(
        '{"name":"cart","hostname":"cart-0","pid":1,"req_id":"$uuid","level":$level,"latency":$ms,'
        '"msg":"handled: $status","time":"$iso","v":0}',
        {"level": 30, "status": 200},
        {"50": {"level": 50}, "60": {"level": 60}, "500": {"status": 500}},
    ),
    "syslog-3164": Format(
        "<$priority>Mar  2 $clock db1 backup[$pid]: run $id ended",
        {"priority": 14},
        {"err": {"priority": 11}, "emerg": {"priority": 8}},
    ),
    "syslog-5424": Format(
        '<$priority>1 $iso db1 backup $pid RUN [meta sequenceId="$id"] run $id ended',
        {"priority": 134},
        {"err": {"priority": 131}, "warning": {"priority": 132}},
    ),
    "journald": Format(
        '{"__REALTIME_TIMESTAMP":"$epoch$micro","PRIORITY":"$priority","SYSLOG_IDENTIFIER":"backup","_PID":"$pid",'
        '"MESSAGE":"backup.service: Main process exited, code=exited, status=$status"}',
        {"priority": 6, "status": "0/SUCCESS"},
        {"err": {"priority": 3}, "failure": {"status": "1/FAILURE"}},
    ),
    "postgres": Format(
        "2026-03-02 $clock.$milli UTC [$pid] app@shop $level:  $message",
        {"level": "LOG", "message": "duration: $ms.$fraction ms  statement: SELECT * FROM orders WHERE id = $id"},
        {
            "deadlock": {"level": "ERROR", "message": "deadlock detected"},
            "FATAL": {"level": "FATAL"},
            "PANIC": {"level": "PANIC"},
        },
    ),
    "postgres-exit": Format(
        '2026-03-02 $clock.$milli UTC [1] LOG:  background worker "parallel worker" (PID $pid) $ending',
        {"ending": "exited with exit code 0"},
        {"exit 1": {"ending": "exited with exit code 1"}, "killed": {"ending": "was terminated by signal 9: Killed"}},
    ),
    "postgres-json": Format(
        '{"timestamp":"2026-03-02 $clock.$milli UTC","user":"app","dbname":"shop","pid":$pid,"remote_host":"$ip",'
        '"remote_port":$port,"error_severity":"$level","state_code":"$state","message":"canceling statement due to '
        '$cause","backend_type":"client backend","query_id":0}',
        {"level": "ERROR", "state": "57014", "cause": "statement timeout"},
        {"lock": {"state": "55P03", "cause": "lock timeout"}, "FATAL": {"level": "FATAL"}, "40001": {"state": "40001"}},
    ),
    "logback": Format(
        "$iso $level 1 --- [nio-8080-exec-4] c.shop.cart.CheckoutController   : checkout $id $outcome in $ms ms",
        {"level": " INFO", "outcome": "completed"},
        {"ERROR": {"level": "ERROR"}, "did not complete": {"outcome": "not completed"}},
    ),
    "python": Format(
        '2026-03-02 $clock,$milli $level uvicorn.access $ip:$port - "GET /orders/$id HTTP/1.1" $status',
        {"level": "INFO", "status": 200},
        {**STATUSES, "CRITICAL": {"level": "CRITICAL"}},
    ),
}


def java_trace(function, line):
    return [
        "java.lang.IllegalStateException: closed",
        "\tat com.shop.db.Pool.borrow(Pool.java:88)",
        f"\tat com.shop.cart.Store.{function}(Store.java:{line})",
        "\tat com.shop.web.Router.dispatch(Router.java:131)",
        "\tat java.base/java.lang.Thread.run(Thread.java:840)",
    ]


def java_trace_with_cause(function, line):
    return [
        "2026-03-02 09:00:00.120 ERROR [main] com.shop.web.Router - request failed",
        "java.util.concurrent.ExecutionException: java.io.IOException: closed",
        "\tat java.base/java.util.concurrent.FutureTask.get(FutureTask.java:191)",
        "\tat com.shop.web.Router.dispatch(Router.java:131)",
        "Caused by: java.io.IOException: closed",
        f"\tat com.shop.cart.Store.{function}(Store.java:{line})",
        "\t... 2 more",
    ]


def python_trace(function, line):
    return [
        "Traceback (most recent call last):",
        '  File "/app/web.py", line 31, in dispatch',
        "    return handler(request)",
        "           ^^^^^^^^^^^^^^^^",
        f'  File "/app/store.py", line {line}, in {function}',
        "    return pool.borrow()",
        '  File "/app/pool.py", line 88, in borrow',
        '    raise RuntimeError("closed")',
        "RuntimeError: closed",
    ]


def python_trace_with_cause(function, line):
    return [
        "Traceback (most recent call last):",
        '  File "/app/pool.py", line 80, in borrow',
        "    return self.free.pop()",
        "IndexError: pop from empty list",
        "",
        "During handling of the above exception, another exception occurred:",
        "",
        *python_trace(function, line),
    ]


def go_trace(function, line):
    return [
        "panic: runtime error: invalid memory address or nil pointer dereference",
        "[signal SIGSEGV: segmentation violation code=0x1 addr=0x0 pc=0x4a2f1c]",
        "",
        "goroutine 1 [running]:",
        f"shop/cart.(*Store).{function}(0x0, {{0x4d1e20, 0x3}})",
        f"\t/app/cart/store.go:{line} +0x1c",
        "main.main()",
        "\t/app/main.go:31 +0x45",
    ]


# Each takes the function and the line number of one inner frame.
TRACES = {
    "java": java_trace,
    "java-with-cause": java_trace_with_cause,
    "python": python_trace,
    "python-with-cause": python_trace_with_cause,
    "go": go_trace,
}
