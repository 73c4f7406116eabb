-- Ferryq's functions as they are now. Every migration ends by running this. A worker of the
-- first release also calls ferryq_claim and ferryq_acknowledge, so their signatures must stay.
--
-- The hot path lives in functions: one round trip each, and plans that are cached even behind a
-- transaction pooler. A queue's statistics are always out of date, so the planner is given no
-- choice but the indexes.
--
-- `kinds` is null for a worker that handles every kind, and an empty string in it stands for
-- messages that have none. Only the index by kind fits "state <= {ready}".

-- name: define
create or replace function ferryq_heads(queue_ text, kinds text[], depth integer)
returns table (level smallint, head bigint, since double precision, tenanted boolean)
language plpgsql stable
    set enable_seqscan = off set enable_bitmapscan = off set jit = off set enable_sort = off
    set plan_cache_mode = force_generic_plan set search_path = {schema}
as $$
begin
    level := 101;
    if kinds is null or '' = any(kinds) then
        loop
            select priority, tenant <> '' into level, tenanted from ferryq_messages
            where state = {ready} and queue = queue_ and priority < level
            order by priority desc, tenant desc limit 1;
            exit when not found;
            return query
                select level, seq, ready_at, tenanted from ferryq_messages
                where state = {ready} and queue = queue_ and priority = level
                    and (kinds is null or coalesce(kind, '') = any(kinds))
                order by tenant, seq limit depth;
        end loop;
        return;
    end if;
    loop
        select priority, tenant <> '' into level, tenanted from unnest(kinds) as own, lateral (
            select priority, tenant from ferryq_messages
            where state <= {ready} and queue = queue_ and kind = own and priority < level
            order by priority desc, tenant desc limit 1
        ) tops
        order by priority desc, tenant desc limit 1;
        exit when not found;
        return query
            select level, seq, ready_at, tenanted from unnest(kinds) as own, lateral (
                select tenant, seq, ready_at from ferryq_messages
                where state <= {ready} and queue = queue_ and kind = own and priority = level
                order by tenant, seq limit depth
            ) firsts
            order by tenant, seq limit depth;
    end loop;
end $$;

-- `takes` lists [priority, tenant, the seq to start after, a limit], to be tried in turn.
create or replace function ferryq_claim(
    token bigint, worker bigint, revision_ bigint, queue_ text, takes json, kinds text[],
    wanted integer, room bigint, durable boolean
) returns setof ferryq_messages
language plpgsql
    set enable_seqscan = off set enable_bitmapscan = off set jit = off set enable_sort = off
    set plan_cache_mode = force_generic_plan set search_path = {schema}
as $$
declare
    take json;
    level smallint;
    tenant_ text;
    after_ bigint;
    most integer;
    others_ahead boolean := false;
    picked tid[] := array[]::tid[];
    more tid[];
    bytes bigint;
begin
    -- The lock keeps a recovery from passing between this check and the commit.
    perform from ferryq_workers, ferryq_meta
    where id = worker and revision = revision_ for key share of ferryq_workers;
    if not found then
        raise 'the worker has lapsed, or its declarations are old' using errcode = 'FQ001';
    end if;
    for take in select json_array_elements(takes) loop
        level := take ->> 0;
        tenant_ := take ->> 1;
        after_ := take ->> 2;
        most := least((take ->> 3)::integer, wanted - cardinality(picked));
        -- Merging the kinds reads `most` rows of each, so it is done only to pass other kinds.
        -- Given "tenant =", the order would be by seq alone, which invites the primary key.
        if kinds is not null and '' <> all(kinds) then
            perform from (
                select kind from ferryq_messages
                where state = {ready} and queue = queue_ and priority = level
                    and (tenant, seq) > (tenant_, after_) and tenant <= tenant_
                order by tenant, seq limit most
            ) ahead where coalesce(kind, '') <> all(kinds) limit 1;
            others_ahead := found;
        end if;
        if others_ahead then
            select array_agg(ctid), sum(size) into more, bytes from (
                select ctid, size from unnest(kinds) as own, lateral (
                    select ctid, seq, octet_length(body) as size from ferryq_messages
                    where state <= {ready} and queue = queue_ and kind = own and priority = level
                        and (tenant, seq) > (tenant_, after_) and tenant <= tenant_
                    order by tenant, seq limit most for update skip locked
                ) of_kind
                order by seq limit most
            ) taken;
        else
            select array_agg(ctid), sum(size) into more, bytes from (
                select ctid, octet_length(body) as size from ferryq_messages
                where state = {ready} and queue = queue_ and priority = level
                    and (tenant, seq) > (tenant_, after_) and tenant <= tenant_
                    and (kinds is null or coalesce(kind, '') = any(kinds))
                order by tenant, seq limit most for update skip locked
            ) taken;
        end if;
        if bytes > room then
            more := array(
                select ctid from (
                    select ctid, sum(octet_length(body)) over (order by seq) - octet_length(body)
                    from ferryq_messages where ctid = any(more)
                ) sized (ctid, before) where before < room
            );
        end if;
        picked := picked || more;
        room := room - coalesce(bytes, 0);
        exit when cardinality(picked) >= wanted or room <= 0;
    end loop;
    if not durable then
        -- If a crash undoes the claim, the check at settlement fails and nothing is committed.
        perform set_config('synchronous_commit', 'off', true);
    end if;
    return query
        update ferryq_messages set state = {running}, claim = token where ctid = any(picked)
        returning *;
end $$;

create or replace function ferryq_acknowledge(seqs bigint[], claims bigint[]) returns integer
language plpgsql
    set enable_seqscan = off set enable_bitmapscan = off set jit = off set enable_sort = off
    set plan_cache_mode = force_generic_plan set search_path = {schema}
as $$
declare
    deleted integer;
begin
    set local role to default; -- a handler may have taken another, for row-level security
    -- Without coalesce, the planner may read every claimed row through that partial index.
    delete from ferryq_messages where seq = any(seqs) and coalesce(claim, 0) = any(claims);
    get diagnostics deleted = row_count;
    return deleted;
end $$;

-- These two are `derived_id` and `reply_token` of model/rows.py.
create or replace function ferryq_derived_id(sent_at double precision, seq bigint) returns text
language sql immutable as $$
    select lpad(to_hex(trunc(sent_at * 1e6)::bigint), 14, '0') || '-' || to_hex(seq)
$$;

create or replace function ferryq_reply_token(destination text, id text) returns text
language sql stable as $$
    select case when id ~ '^[0-9a-f]{{14}}-[0-9a-f]{{1,15}}([.][0-9]+)?$' then id || ' ' || destination
    else left(encode(sha256(
        convert_to(destination, 'utf8') || decode('00', 'hex') || convert_to(id, 'utf8')
    ), 'hex'), 32) end
$$;

-- Reads what a message's end needs of its extras. JSON that holds a NUL, or a character that the
-- database's encoding lacks, is not `readable` here.
create or replace function ferryq_extras(
    extras bytea, out readable boolean, out member_of text, out reply_to text,
    out reply_kept_for double precision, out progress json
) language plpgsql stable as $$
begin
    readable := true;
    if extras is not null then
        select * into member_of, reply_to, reply_kept_for, progress
        from json_to_record(convert_from(extras, 'utf8')::json)
            as parsed ("group" text, reply_to text, reply_kept_for double precision, progress json);
    end if;
exception when data_exception or feature_not_supported then
    readable := false;
end $$;

-- Ends the windows of these ids. Given a list of them, the planner may read all of the queue's.
create or replace function ferryq_forget_ids(queue_ text, ids text[]) returns void
language plpgsql set enable_seqscan = off set jit = off set search_path = {schema}
as $$
begin
    delete from ferryq_ids where ctid = any(array(
        select (select ctid from ferryq_ids where queue = queue_ and id = given)
        from unnest(ids) as given
    ));
end $$;

-- Remembers the ids, and gives those that are neither in the queue nor within their window.
create or replace function ferryq_first_seen(
    queue_ text, ids text[], now_ double precision, until double precision
) returns text[]
language plpgsql
    set enable_seqscan = off set enable_bitmapscan = off set jit = off
    set plan_cache_mode = force_generic_plan set search_path = {schema}
as $$
declare
    fresh text[];
    repeats text[];
begin
    -- A racing sender waits here for the other's commit. One order of ids prevents deadlocks.
    -- A conflict locks its row even if nothing is updated, so known repeats are left out first.
    with remembered as (
        insert into ferryq_ids as seen (queue, id, expires_at, schema_version)
        select queue_, given, until, 2 from unnest(ids) as given
        where coalesce(
            (select expires_at <= now_ from ferryq_ids where queue = queue_ and id = given), true
        )
        order by given collate "C"
        on conflict (queue, id) do update set expires_at = excluded.expires_at
        where seen.expires_at <= now_
        returning id
    )
    select array(select id from remembered) into fresh;
    -- A dead letter does not count. The subqueries keep the planner to a probe or two for each id,
    -- and the one that names no id spares a queue without sessions the second probe.
    repeats := array(
        select given from unnest(fresh) as given
        where (select min(state) from ferryq_messages where queue = queue_ and id = given) < {dead}
        or (select id from ferryq_members where queue = queue_ order by id limit 1) is not null
        and (
            select min((
                select state from ferryq_messages
                where seq = member.seq and sent_at = member.sent_at
            ))
            from ferryq_members as member where queue = queue_ and id = given
        ) < {dead}
        -- Generated ids have no window. Their forms are in model/rows.py.
        or case
            when substr(given, 15, 1) not in ('-', 'r') then false
            when given ~ '^[0-9a-f]{{14}}-[0-9a-f]{{1,15}}$' then (
                select queue = queue_ and state <> {dead} and id is null
                    and given = ferryq_derived_id(sent_at, seq)
                from ferryq_messages
                where seq = ('x' || lpad(substr(given, 16), 16, '0'))::bit(64)::bigint
            )
            when given ~ '^[0-9a-f]{{14}}r[0-9a-f]{{16}}$' then (
                select outcome <> {failed_reply} from ferryq_replies
                where token = ferryq_reply_token(queue_, given)
            )
        end
    );
    if cardinality(repeats) = 0 then
        return fresh;
    end if;
    perform ferryq_forget_ids(queue_, repeats); -- A dropped repeat does not start a new window.
    return array(select unnest(fresh) except select unnest(repeats));
end $$;

-- Merges each debounce key's waiting rows, as debouncing.py explains, and gives the messages that
-- were replaced. A sender tells how many messages it has just `sent`. It leaves to a worker the keys
-- whose line was already long or has extras that it cannot read, and those that are overdue, since
-- constant sends would otherwise keep the row locked against every claim.
create or replace function ferryq_debounce(
    queue_ text, keys text[], now_ double precision, sent integer = null
) returns setof ferryq_messages
language plpgsql
    set enable_seqscan = off set enable_bitmapscan = off set jit = off
    set plan_cache_mode = force_generic_plan set search_path = {schema}
as $$
declare
    sender constant boolean := sent is not null;
    long_line constant integer := sent + 200;
    oldests bigint[];
    newests bigint[];
    limits double precision[];
    merged bigint[];
begin
    -- At a stricter level, locking a row that has changed would fail the user's transaction.
    if current_setting('transaction_isolation') <> 'read committed' then
        return;
    end if;
    -- A message that has run, and so has a reason, sets no limit on the delay of the next.
    with waiting as materialized (
        select seqs from unnest(keys) as debounced, lateral (
            select array_agg(seq) as seqs
            from (
                select seq, extras, due_by from ferryq_messages
                where queue = queue_ and order_key = debounced
                    and state < {dead} and state + 0 <> {running}
                limit long_line
            ) as line
            having count(*) > 1 and (sender and (
                count(*) = long_line
                or not bool_and((ferryq_extras(extras)).readable)
                    filter (where sender and extras is not null)
                or min(due_by) <= now_
                    and exists (select from ferryq_workers where expires_at > now_)
            )) is not true
        ) as crowded
    ), lines as materialized (
        select seqs, held.* from waiting, lateral (
            select min(seq) as oldest, max(seq) as newest,
                min(coalesce(due_by, sent_at + {most_delays} * (ready_at - sent_at)))
                    filter (where reason is null) as latest
            from (
                select seq, sent_at, ready_at, due_by, reason from ferryq_messages
                where seq = any(seqs) and state + 0 in ({ready}, {delayed}, {blocked})
                for update skip locked
            ) as locked
            having count(*) = cardinality(seqs)
        ) as held
    )
    select array_agg(oldest), array_agg(newest), array_agg(latest),
        array(select unnest(seqs) from lines)
    into oldests, newests, limits, merged from lines;
    if oldests is null then
        return;
    end if;
    return query select * from ferryq_messages
    where seq = any(array(select unnest(merged) except select unnest(newests)));
    -- A derived id would change with the seq, so it is written out.
    update ferryq_messages as oldest set
        state = case when oldest.state = {ready} and due_at <= now_ then {ready} else {blocked} end,
        id = coalesce(newest.id, ferryq_derived_id(newest.sent_at, newest.seq)),
        ready_at = due_at, due_by = latest, sent_at = newest.sent_at,
        expires_at = newest.expires_at, priority = newest.priority, tenant = newest.tenant,
        kind = newest.kind, extras = newest.extras, body = newest.body, attempts = newest.attempts,
        suspicion = newest.suspicion, reason = newest.reason, traceback = newest.traceback
    from unnest(oldests, newests, limits) as move (place, source, latest), lateral (
        select *, least(ready_at, greatest(sent_at, coalesce(latest, ready_at))) as due_at
        from ferryq_messages where seq = source limit 1
    ) as newest
    where oldest.seq = any(array[place]); -- Given "=", the planner may hash the whole table.
    delete from ferryq_messages
    where seq = any(array(select unnest(merged) except select unnest(oldests)));
end $$;

-- A sender's debounce. It ends the replaced messages as endings.py would: their groups count them
-- as cancelled, and their outcomes are kept in the form that model/jobs.py gives.
create or replace function ferryq_replace_waiting(
    queue_ text, keys text[], now_ double precision, sent integer, channel text, reason_ text,
    keep_results double precision, request_kept_for double precision
) returns void
language plpgsql as $$ -- It runs under the settings of ferryq_send.
declare
    payloads text[];
begin
    with replaced as materialized (
        select seq, sent_at, coalesce(id, ferryq_derived_id(sent_at, seq)) as id, member_of,
            reply_to, json_build_array('cancelled', kind, priority, attempts, progress) as details,
            coalesce(
                reply_kept_for, nullif(keep_results, 0),
                case when reply_to is not null then request_kept_for end
            ) as kept_for
        from ferryq_debounce(queue_, keys, now_, sent), ferryq_extras(extras)
        where extras is not null or keep_results > 0
    ), tallied as (
        insert into ferryq_tallies (id, began_at, pending, cancelled)
        select member_of, now_, -count(*), count(*) from replaced
        where member_of is not null group by 1
        returning id
    ), answered as (
        insert into ferryq_replies as earlier
            (token, expires_at, outcome, sent_at, ended_at, value, details)
        select distinct on (1) coalesce(reply_to, ferryq_reply_token(queue_, id)), now_ + kept_for,
            {failed_reply}, sent_at, now_, convert_to(reason_, 'utf8'),
            convert_to(details::text, 'utf8')
        from replaced where kept_for > 0 order by 1, seq desc
        on conflict (token) do update set
            expires_at = excluded.expires_at, outcome = excluded.outcome,
            sent_at = excluded.sent_at, ended_at = excluded.ended_at, value = excluded.value,
            details = excluded.details
        where coalesce(earlier.sent_at <> excluded.sent_at, true)
        returning token
    )
    select array(
        select '["tallied"]' from tallied
        union -- With no token, the notification sends every waiter to look.
        select json_build_array('reply', case count(*) when 1 then min(token) else '' end)::text
        from answered having count(*) > 0
    ) into payloads;
    if cardinality(payloads) > 0 then
        perform pg_notify(channel, payload) from unnest(payloads) as payload;
    end if;
end $$;

-- Carries out a plan, which postgres/encoded_plan.py gives as an array for each column that it
-- uses. Bodies and extras are slices of `bytes`. If there were repeats it gives the places of the
-- copies that it has `kept`, and if the plan `wants_seqs` the keys of the new rows. It declines,
-- with null `seqs` and no change, if it is given a revision or a time that is out of date.
create or replace function ferryq_send(
    revision_ bigint, expected_clock double precision, now_ double precision, plan text,
    bytes bytea, channel text, payloads text[],
    out clock double precision, out kept integer[], out seqs bigint[]
)
language plpgsql
    set enable_seqscan = off set enable_bitmapscan = off set jit = off
    set plan_cache_mode = force_generic_plan set search_path = {schema}
as $$
declare
    clock_tolerance constant double precision := 1;
    -- In a variable, unlike a record's field, an element is found without reading those before it.
    queues text[]; states smallint[]; priorities smallint[]; ready_times double precision[];
    expiry_times double precision[]; part_counts integer[]; tenants text[]; kinds text[];
    ids text[]; order_keys text[]; after_groups text[]; reasons text[]; groups text[];
    body_at integer[]; body_size integer[]; extras_at integer[]; extras_size integer[];
    destinations text[]; given_ids text[]; reply_tokens text[];
    checks json; sessions json; debounced json; refused json; wants_seqs boolean;
    places integer[];
    repeats jsonb; -- For each queue that has any, an object whose keys are its repeated ids.
    session record;
begin
    clock := date_part('epoch', clock_timestamp());
    if abs(clock - expected_clock) > clock_tolerance or revision_ is not null and not exists (
        select from ferryq_meta where revision = revision_ and not exists (table ferryq_revisions)
    ) then
        return;
    end if;
    select columns.* into
        queues, states, priorities, ready_times,
        expiry_times, part_counts, tenants, kinds,
        ids, order_keys, after_groups, reasons, groups,
        body_at, body_size, extras_at, extras_size,
        destinations, given_ids, reply_tokens,
        checks, sessions, debounced, refused, wants_seqs
    from json_to_record(plan::json) as columns (
        queue text[], state smallint[], priority smallint[], ready_at double precision[],
        expires_at double precision[], parts integer[], tenant text[], kind text[],
        id text[], order_key text[], after_group text[], reason text[], member_of text[],
        body_at integer[], body_size integer[], extras_at integer[], extras_size integer[],
        destination text[], given_id text[], reply_to text[],
        checks json, sessions json, debounced json, refused json, wants_seqs boolean
    );
    places := array(select generate_series(1, cardinality(body_at)));
    if cardinality(queues) = 1 then -- It is given once if all the copies have the same.
        queues := array_fill(queues[1], array[cardinality(places)]);
    end if;

    if checks is not null then
        select jsonb_object_agg(queue, (
            select jsonb_object_agg(id, true)
            from (select unnest(given) except select unnest(unused)) as repeated (id)
        )) into repeats
        from json_to_recordset(checks) as listed (queue text, given text[], until double precision),
            ferryq_first_seen(queue, given, now_, until) as unused
        where cardinality(unused) < cardinality(given);
    end if;

    if repeats is not null then
        -- A session that has lost messages is packed anew, as a MessagePack array of the rest.
        for session in
            select i, rest.* from json_to_recordset(sessions) as listed (i integer, members json),
            lateral (
                select count(*)::integer as parts, (array_agg(kind order by at))[1] as kind,
                    max(priority) as priority,
                    string_agg(substr(bytes, at, size), '' order by at) as members
                from json_to_recordset(members)
                    as member (id text, kind text, priority smallint, at integer, size integer)
                where repeats #> array[queues[i], id] is null
            ) as rest
            where rest.parts < part_counts[i]
        loop
            part_counts[session.i] := session.parts;
            continue when session.parts = 0;
            kinds[session.i] := session.kind;
            priorities[session.i] := session.priority;
            body_at[session.i] := length(bytes) + 1;
            bytes := bytes || (decode('dd', 'hex') || int4send(session.parts) || session.members);
            body_size[session.i] := length(bytes) + 1 - body_at[session.i];
        end loop;
        given_ids := coalesce(given_ids, ids);
        places := array(
            select i from unnest(places) as i
            where repeats #> array[queues[i], given_ids[i]] is null
                and part_counts[i] is distinct from 0
        );
        kept := places;
    end if;

    with stored as (
        insert into ferryq_messages (
            queue, state, priority, sent_at, ready_at, expires_at, parts, tenant, kind, id,
            order_key, after_group, reason, body, extras
        )
        select queues[i], coalesce(states[i], {ready}), priorities[i], now_,
            coalesce(ready_times[i], now_), expiry_times[i], part_counts[i],
            coalesce(tenants[i], ''), kinds[i], ids[i], order_keys[i], after_groups[i], reasons[i],
            substr(bytes, body_at[i], body_size[i]),
            substr(bytes, extras_at[i], nullif(extras_size[i], 0))
        from unnest(places) as i where destinations[i] is null
        returning seq
    )
    select array(select seq from stored where wants_seqs) into seqs;

    -- The copies of an outbound send share one entry. Its stamp stands in place of their extras.
    if destinations is not null then
        insert into ferryq_outbox (sent_at, destination, priority, subscriptions, stamp, body)
        select now_, destinations[i], priorities[i],
            to_json(nullif(new_to, array[destinations[i]]))::text,
            substr(bytes, extras_at[i], extras_size[i]), substr(bytes, body_at[i], body_size[i])
        from (
            select min(i) as i, array_agg(queues[i] order by i) as new_to from unnest(places) as i
            where destinations[i] is not null group by extras_at[i] order by 1
        ) as entries;
    end if;

    if sessions is not null then
        insert into ferryq_members (seq, sent_at, queue, id)
        select stored.seq, now_, queues[i], member.id
        from json_to_recordset(sessions) as listed (i integer, members json), lateral (
            -- Adding zero keeps the planner off the primary key.
            select max(seq + 0) as seq from ferryq_messages where queue = queues[i] and id = ids[i]
        ) as stored, json_to_recordset(members) as member (id text)
        where i = any(places) and destinations[i] is null
            and member.id is not null and repeats #> array[queues[i], member.id] is null;
    end if;

    if order_keys is not null then
        insert into ferryq_turns (queue, order_key, priority)
        select queues[i], order_keys[i], max(priorities[i]) from unnest(places) as i
        where order_keys[i] is not null and states[i] = {blocked} group by 1, 2;
    end if;

    if groups is not null or after_groups is not null then
        insert into ferryq_tallies (id, began_at, pending, dead)
        select groups[i], now_,
            sum(case states[i] when {dead} then 0 else coalesce(part_counts[i], 1) end),
            sum(case states[i] when {dead} then coalesce(part_counts[i], 1) else 0 end)
        from unnest(places) as i where groups[i] is not null group by 1
        union all
        select after_groups[i], now_, 0, 0 from unnest(places) as i
        where after_groups[i] is not null group by 1;
    end if;

    -- A request that reuses an id must not find the earlier reply.
    if reply_tokens is not null then
        delete from ferryq_replies
        where token = any(array(select reply_tokens[i] from unnest(places) as i));
    end if;

    if refused is not null then
        insert into ferryq_replies (token, expires_at, outcome, ended_at, value)
        select token, until, {failed_reply}, now_, convert_to(reason, 'utf8')
        from json_to_recordset(refused)
            as request (token text, i integer, reason text, until double precision)
        where i is null or i = any(places)
        on conflict (token) do update set
            expires_at = excluded.expires_at, outcome = excluded.outcome, sent_at = null,
            ended_at = excluded.ended_at, value = excluded.value, details = null;
    end if;

    if debounced is not null then
        perform ferryq_replace_waiting(
            queue, keys, now_, cardinality(places), channel, reason, keep_results, request_kept_for
        )
        from json_to_recordset(debounced) as listed (
            queue text, keys text[], reason text, keep_results double precision,
            request_kept_for double precision
        );
    end if;

    if cardinality(payloads) > 0 then
        perform pg_notify(channel, payload) from unnest(payloads) as payload;
    end if;
end $$;

-- Gives those of a JSON list of tokens that have a receipt. Being stable, it reads both tables in
-- its caller's snapshot, so a receipt that is being folded is found in one of them.
create or replace function ferryq_find_receipts(queue_ text, tokens text) returns text[]
language plpgsql stable
    set enable_seqscan = off set enable_bitmapscan = off set jit = off
    set plan_cache_mode = force_generic_plan set search_path = {schema}
as $$
begin
    return array(
        with given as materialized (
            select listed, ferryq_packed_token(listed) as packed
            from json_array_elements_text(tokens::json) as items (listed)
        )
        select listed from given
        where (select true from ferryq_receipts where queue = queue_ and token = packed) or (
            select position(substr(packed, length(packed)) in endings) > 0
            from ferryq_folded_receipts
            where queue = queue_ and stem = substr(packed, 1, length(packed) - 1)
        )
    );
end $$;

-- Read by a cursor WITH HOLD, which runs at commit unless Ferryq has closed it first.
create or replace function ferryq_refuse_commit() returns void language plpgsql as $$
begin
    raise 'COMMIT is not allowed: Ferryq commits this transaction itself'
        using errcode = 'invalid_transaction_termination';
end $$;

create or replace function ferryq_refuse_lost_claim() returns boolean language plpgsql as $$
begin
    raise 'another worker has taken over a message of this batch' using errcode = 'FQ002';
end $$;

create or replace function ferryq_refuse_outdated() returns boolean language plpgsql as $$
begin
    raise 'the declarations have changed since this process read them' using errcode = 'FQ001';
end $$;

-- It runs at the commit of a change to the declarations, so their revision is locked only briefly.
create or replace function ferryq_publish_revision() returns trigger
language plpgsql set search_path = {schema}
as $$
begin
    update ferryq_meta set revision = new.revision;
    delete from ferryq_revisions where revision = new.revision;
    return null;
end $$;

drop trigger if exists ferryq_publish_revision on ferryq_revisions;
create constraint trigger ferryq_publish_revision after insert on ferryq_revisions
deferrable initially deferred for each row execute function ferryq_publish_revision();
