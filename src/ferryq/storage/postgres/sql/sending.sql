-- name: insert
-- Only the columns that a message uses are named, which keeps a plain one cheap.
-- If a parameter's value made the condition any cheaper, it would be planned anew for each send.
insert into {schema}.ferryq_messages (<columns>)
select <values> from {schema}.ferryq_meta where revision = coalesce(%(revision)s::bigint, revision)
returning seq, case when %(payload)s::text <> '' then pg_notify(%(channel)s, %(payload)s) end

-- name: insert_later
-- Nobody waits to learn whether a row was stored, so old declarations must be an error.
insert into {schema}.ferryq_messages (<columns>)
select <values> where case
    when (select revision from {schema}.ferryq_meta limit 1) = %(revision)s then true
    else {schema}.ferryq_refuse_outdated()
end

-- name: send
-- Given arrays, asyncpg would first ask the server about their types.
select clock, to_json(kept)::text, to_json(seqs)::text from {schema}.ferryq_send(
    %(revision)s, %(clock)s, %(now)s, %(plan)s, %(bytes)s, %(channel)s, %(payloads)s
)

-- name: send_later
-- It gives a row unless every copy was a repeat.
select true from {schema}.ferryq_send(
    %(revision)s, null, %(now)s, %(plan)s, %(bytes)s, %(channel)s, null
)
where case
    when seqs is null then {schema}.ferryq_refuse_outdated()
    else kept is null or cardinality(kept) > 0
end
